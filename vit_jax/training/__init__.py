"""The one training loop, and what it needs: optimizers, devices, evaluation, the workdir."""

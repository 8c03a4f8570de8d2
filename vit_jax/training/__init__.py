"""The set-up of a run, the one training loop, and its evaluation, saving and workdir."""

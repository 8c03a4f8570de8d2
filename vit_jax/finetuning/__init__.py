"""`vit-jax finetune`, which chooses a run's settings from the data, the weights and the machine."""

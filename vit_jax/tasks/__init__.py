"""What a model is trained for: each task is a loss, metrics and a batch layout."""

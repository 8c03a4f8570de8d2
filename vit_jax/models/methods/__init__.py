"""Later papers' methods that change how a model is trained or run."""

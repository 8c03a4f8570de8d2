"""The readers of weights, with one file or folder for each format."""

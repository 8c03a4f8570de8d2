"""The readers of data sets, with one file or folder for each layout."""

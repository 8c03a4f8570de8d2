"""Reads and writes data sets in the format of TensorFlow Datasets."""

"""Sources of images, decoding, cropping and batching."""

"""Crops and augments images, on the host and on the device."""

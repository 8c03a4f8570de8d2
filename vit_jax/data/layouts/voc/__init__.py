"""Reads Pascal VOC's boxes, in `voc.py`, and its label maps, in `voc_maps.py`."""

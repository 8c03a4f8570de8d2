"""The array functions of detectors: boxes, anchors, assignment, NMS and RoIAlign."""

"""Exports to ONNX, which needs the extra `onnx`. `writer.py` is the place to start."""

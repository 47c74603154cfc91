"""A graph from any exporter. Its reference is the same file in ONNX Runtime."""

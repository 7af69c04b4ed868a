"""Drive another tool's ONNX decoder."""

"""Drive another tool's ONNX decoder, or a program that a user traced."""

"""From an ExportedProgram to the ONNX graph of each target, a pass a file."""

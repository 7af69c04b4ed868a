"""Named rewrites of the ONNX graph. `lowering.pipeline` picks and orders them."""

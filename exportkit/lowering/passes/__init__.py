"""Named rewrites of the ONNX graph. `order` picks and orders them."""

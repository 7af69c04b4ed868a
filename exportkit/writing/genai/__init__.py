"""What onnxruntime-genai 0.18 needs to run an export."""

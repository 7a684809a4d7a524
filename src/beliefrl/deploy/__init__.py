"""A trained agent in use: loaded, or exported to ONNX."""

"""A trained agent in use: loaded, or exported as ONNX, C or an FMU."""

"""Agents as ONNX, with a runner that needs no JAX."""

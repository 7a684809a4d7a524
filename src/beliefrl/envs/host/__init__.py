"""Environments that run as ordinary Python. Nothing here imports JAX: workers start fast."""

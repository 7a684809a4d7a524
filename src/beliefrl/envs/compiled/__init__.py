"""Environments written in JAX, which compile together with the policy."""

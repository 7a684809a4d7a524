"""Deterministic actors that learn from a large replay: the parts of MQL and DrQ-v2."""

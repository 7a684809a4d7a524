"""Equations as pure functions of arrays."""

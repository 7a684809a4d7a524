"""Trials, and the ways to collect and keep them."""

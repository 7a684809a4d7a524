"""Scoring a policy."""

"""Logs of many tasks: reading, checking and writing them, and drawing trials from them."""

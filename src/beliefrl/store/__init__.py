"""A run's folder, and the format of each file in it."""

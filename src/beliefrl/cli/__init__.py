"""The command line. Each command wraps the Python function of its name."""

"""The commands that compose training, stored runs and reports."""

"""Distilling a teacher into a controller on a few bits, with a model of those bits."""

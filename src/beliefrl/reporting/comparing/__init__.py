"""Comparing methods over environments and seeds: statistics, figures, tables and their page."""

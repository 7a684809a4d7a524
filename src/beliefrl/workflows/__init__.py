"""Jobs that compose runs and reports."""

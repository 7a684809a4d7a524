"""Settings: frozen dataclasses, changed by dotted name from flags, files and Python alike."""

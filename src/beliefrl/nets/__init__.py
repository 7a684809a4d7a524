"""Networks. They are initialised in NumPy, so that starting a run compiles nothing."""

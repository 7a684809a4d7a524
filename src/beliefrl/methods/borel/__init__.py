"""BOReL (Dorfman et al., 2021)."""

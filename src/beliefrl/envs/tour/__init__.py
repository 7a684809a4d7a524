"""Camera tours through rooms (Xie et al., 2023)."""

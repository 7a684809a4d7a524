"""Meta-Q-Learning (Fakoor et al., 2020)."""

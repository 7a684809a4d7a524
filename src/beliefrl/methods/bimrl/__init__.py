"""BIMRL (Rohani et al., 2022)."""

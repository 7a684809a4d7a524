"""SDVT (Lee, Cho and Sung, 2023)."""

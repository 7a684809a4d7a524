"""Labels, finite models, and certificates of what a controller does."""

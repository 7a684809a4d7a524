"""The belief model: a sequential VAE over the hidden task."""

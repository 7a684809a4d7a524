"""The one training loop, and setting it up."""

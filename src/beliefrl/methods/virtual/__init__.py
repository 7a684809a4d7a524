"""Virtual trials: real dynamics, with the rewards of a task that the decoder imagines."""

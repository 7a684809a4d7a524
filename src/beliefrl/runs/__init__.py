"""The training loop, the run folder, evaluation and loaded agents."""

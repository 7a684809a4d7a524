"""Reinforcement-learning algorithms, their optimiser and their replay."""

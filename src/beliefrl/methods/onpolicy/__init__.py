"""The parts that VariBAD, RL² and the baselines are assembled from."""

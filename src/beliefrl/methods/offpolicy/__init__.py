"""The parts that BOReL, off-policy VariBAD, DQN and SAC are assembled from."""

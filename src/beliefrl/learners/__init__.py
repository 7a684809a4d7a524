"""Update rules: PPO and the belief model."""

"""The yardstick: sb3-contrib's RecurrentPPO on the gridworld. Usage: recurrent_ppo.py SEED

It prints the exact return over the 21 goals as it trains. The environment is written again here
in NumPy, so that this process pays for no import of JAX.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.vec_env import DummyVecEnv

GOALS = [(x, y) for x in range(5) for y in range(5) if x > 1 or y > 1]
MOVES = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
FRAMES, BETWEEN_EVALUATIONS = 5_000_000, 5 * 64 * 60


class GridTrial(gymnasium.Env):
    """A whole trial as one episode: one-hot x and y, the last reward and the episode's clock."""

    observation_space = gymnasium.spaces.Box(-1, 1, (12,))
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self, goal: tuple[int, int] | None = None) -> None:
        self.fixed_goal = goal

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.goal = self.fixed_goal or GOALS[self.np_random.integers(len(GOALS))]
        self.cell, self.time = (0, 0), 0
        return self._observation(0.0), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        (x, y), (dx, dy) = self.cell, MOVES[action]
        self.cell, self.time = (min(max(x + dx, 0), 4), min(max(y + dy, 0), 4)), self.time + 1
        reward = 1.0 if self.cell == self.goal else -0.1
        if self.time % 15 == 0:
            self.cell = (0, 0)
        return self._observation(reward), reward, self.time == 60, False, {}

    def _observation(self, reward: float) -> np.ndarray:
        observation = np.zeros(12, np.float32)
        observation[self.cell[0]] = observation[5 + self.cell[1]] = 1
        observation[10:] = reward, self.time % 15 / 15
        return observation


def exact_return(model: RecurrentPPO) -> float:
    envs = DummyVecEnv([lambda goal=goal: GridTrial(goal) for goal in GOALS])
    observations, memory, total = envs.reset(), None, 0.0
    for _ in range(60):
        actions, memory = model.predict(observations, memory, deterministic=True)
        observations, rewards, _, _ = envs.step(actions)
        total += rewards.mean()
    return total


def main() -> None:
    model = RecurrentPPO(
        "MlpLstmPolicy",
        DummyVecEnv([GridTrial] * 64),
        n_steps=60,
        batch_size=960,
        n_epochs=2,
        learning_rate=2e-3,
        gamma=0.97,
        gae_lambda=0.9,
        ent_coef=0.03,
        policy_kwargs={"lstm_hidden_size": 64},
        seed=int(sys.argv[1]),
        device="cpu",
    )
    while model.num_timesteps < FRAMES:
        model.learn(BETWEEN_EVALUATIONS, reset_num_timesteps=False)
        print(
            f"{model.num_timesteps:,} of {FRAMES:,} frames, return {exact_return(model):.5g}",
            flush=True,
        )


if __name__ == "__main__":
    main()

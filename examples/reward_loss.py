"""VariBAD whose belief must also predict the mean reward of its trial."""

from dataclasses import dataclass

from numpy.random import Generator

from beliefrl import extend


class MeanReward(extend.LossTerm):
    @dataclass(frozen=True)
    class Settings:
        weight: float = 1.0
        """Weight on the squared error in the mean reward."""

    head: extend.Linear

    def __init__(self, rng: Generator, settings: Settings, sizes: extend.Sizes) -> None:
        self.settings, self.head = settings, extend.Linear(rng, sizes.inputs, 1)

    def __call__(self, batch: extend.BeliefBatch) -> dict:
        mean_reward = batch.weights @ batch.steps["reward"]
        error = (self.head(batch.latent) - mean_reward)[..., 0] ** 2
        return {"mean_reward": (self.settings.weight, error)}


PREDICTIVE = extend.with_parts("varibad", mean_reward=MeanReward)

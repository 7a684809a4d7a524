"""DrQ-v2 (Yarats et al., 2022): continuous control from images."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.defaults import difficulty, td_discount, trials_for, until_a_plateau
from beliefrl.agents.windowed import WindowedLearner
from beliefrl.agents.windowed_config import (
    ActingConfig,
    AdaptConfig,
    RowReplayConfig,
    WindowedConfig,
)
from beliefrl.core.method import Method, Metrics, RunConfig
from beliefrl.envs.spec import Spec
from beliefrl.methods.presets import read_presets
from beliefrl.nets.convolution import PixelConfig
from beliefrl.nets.deterministic import Action, Critic
from beliefrl.nets.values import LayersConfig
from beliefrl.nets.window_encoder import ContextConfig, EncodedWindow, WindowEncoder
from beliefrl.rl.algorithm import Batch, Stage
from beliefrl.rl.td3 import TD3, StepConfig, TD3State, perturbed
from beliefrl.settings.values import NonNegative

_IMAGE_SIZE = 42


@dataclass(frozen=True, kw_only=True)
class DrQConfig:
    noise_clip: NonNegative = 0.3
    """The most that the noise on an action may be in an update."""


class DrQ(TD3):
    """TD3 on randomly shifted images, with no delay and no target actor. Both of its losses use
    the noise of exploration."""

    def step(
        self, state: TD3State, batch: Batch, key: PRNGKeyArray, now: Stage
    ) -> tuple[TD3State, Metrics]:
        keys = jax.random.split(key, 3)
        # 1. The n-step target, from the shifted later images.
        target = self.target(state, batch, keys[0], now)
        # 2. Improve the critics and the convolutions, on the shifted present images.
        state, seen, metrics = self.improve_critic(state, batch, target, keys[1], now)
        # 3. Improve the actor on the same features, and move the target critics.
        return self.move_targets(self.improve_actor(state, seen, keys[2], now)), metrics

    def next_action(
        self, state: TD3State, seen: EncodedWindow, noise: Action, now: Stage
    ) -> Action:
        return perturbed(state.actor(seen), noise * now.noise, self.config.noise_clip)

    def actor_value(
        self, critic: Critic, seen: EncodedWindow, mean: Action, noise: Action, now: Stage
    ) -> Float[Array, " batch"]:
        return critic(seen, perturbed(mean, noise * now.noise, self.config.noise_clip)).min(axis=0)

    def init(self, rng: np.random.Generator, inputs: WindowEncoder) -> TD3State:
        return super().init(rng, inputs).replace(target_actor=None)


@dataclass(frozen=True, kw_only=True)
class DrQv2Config(WindowedConfig):
    drq: DrQConfig = field(default_factory=DrQConfig)


def _defaults(spec: Spec) -> DrQv2Config:
    frames = int(round(40_000 * difficulty(spec), -4))
    return DrQv2Config(
        run=RunConfig(
            frames=frames,
            trials_per_iteration=trials_for(spec, 800),
            evaluations=10,
            evaluation_trials=8,
            image_size=_IMAGE_SIZE,
        ),
        policy=LayersConfig(layers=(128, 128)),
        pixels=PixelConfig(),
        context=ContextConfig(steps=0),
        acting=ActingConfig(repeat=2, noise_frames=frames // 2, random_frames=frames // 25),
        replay=RowReplayConfig(rows=200_000, warmup_frames=frames // 25),
        td=StepConfig(
            discount=min(0.97, td_discount(spec)), batch_steps=64, target_rate=0.02, saturation=0.1
        ),
        adapt=AdaptConfig(
            new_updates=5,
            old_updates=15,
            old_batch_steps=64,
            features="all",
            inverse_penalty=0.5,
            normalise=True,
            proximal=None,
            noise=0.2,
        ),
    )


DRQV2 = Method(
    summary="off-policy control from pixels [needs images and continuous actions]",
    defaults=_defaults,
    build=lambda config, spec: WindowedLearner(config, spec, DrQ, config.drq),
    untuned=lambda spec: {**until_a_plateau(spec), "adapt.validation_trials": 3},
    presets=read_presets("drqv2"),
    image_size=_IMAGE_SIZE,
)

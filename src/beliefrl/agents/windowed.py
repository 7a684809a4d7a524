"""Learning by TD3 from a large replay, a little after each batch of trials."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.learner import AnnealingLearner
from beliefrl.agents.parts import sizes_for
from beliefrl.agents.window_policy import WindowPolicy
from beliefrl.agents.windowed_config import WindowedConfig
from beliefrl.compiling import compile_program
from beliefrl.core.method import Metrics, Phase, Traits
from beliefrl.core.randomness import draw_key, with_key_data
from beliefrl.core.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.nets.layers import Module, parameter
from beliefrl.nets.normaliser import Normaliser
from beliefrl.nets.window_encoder import WindowEncoder
from beliefrl.rl.algorithm import Batch, Stage
from beliefrl.rl.bonus import Bonus
from beliefrl.rl.optimiser import annealed, progress_between
from beliefrl.rl.replay import Replay
from beliefrl.rl.td3 import TD3, TD3State

_UPDATES_PER_CALL = 16


class WindowedState(Module):
    networks: TD3State
    frames: Float[Array, ""]
    exploration: Float[Array, ""]
    random: Float[Array, ""]
    bonus: Bonus | None
    bonus_normaliser: Normaliser | None
    """Normalises whole observations, images included, for the bonus."""


class WindowedLearner(AnnealingLearner):
    """MQL's and DrQ-v2's loop: store each batch of trials, then make the updates that are due."""

    def __init__(self, config: WindowedConfig, spec: Spec, algorithm: type[TD3], own: Any) -> None:
        super().__init__(config, spec)
        self.layout, context = config.layout(spec), config.context
        widths = {"state": self.layout.vector_size, "action": self.layout.actions}
        sizes = sizes_for(widths, context.hidden_size, spec)
        memory = config.memory_maker(context.cell, context.steps, sizes)
        # With a bonus, rewards are in units of the largest.
        normalises = config.td.normalise_rewards and config.bonus.kind == "none"
        td = replace(config.td, normalise_rewards=normalises)
        self.algorithm = algorithm(td, config.policy, own, self.layout.actions, memory)
        # On a CPU, the gradient of a convolution is over ten times slower inside a scan.
        self._per_call = 1 if self.layout.images else _UPDATES_PER_CALL
        self._update = compile_program(with_key_data(self.algorithm.update, 2), donate_argnums=0)
        self._pay = compile_program(with_key_data(Bonus.intrinsic_reward, 4))

    def train_from_replay(
        self, state: WindowedState, replay: Replay, trials: Trials, rng: np.random.Generator
    ) -> tuple[WindowedState, dict[str, float]]:
        config, networks, done = self.config, state.networks, self._calls(replay.frames)
        paid, bonus_metrics = None, {}
        if state.bonus is not None:
            # Stored at its first weight, and annealed when it is drawn.
            bonus, intrinsic, bonus_metrics = self._pay(
                state.bonus, state.bonus_normaliser, trials, 0, draw_key(rng)
            )
            state, paid = state.replace(bonus=bonus), np.asarray(intrinsic.bonus)
        replay.add(trials, paid)
        sees = replay.frames >= (config.pixels.blind_frames if config.pixels else 0)
        progress = np.float32(self._host_progress(state))
        now = Stage(progress, state.exploration, trunk_learns=np.float32(sees))
        measured: list[Metrics] = []
        for _ in range(self._calls(replay.frames) - done):
            batches = self.draw(state, replay, rng, (self._per_call, config.td.batch_steps))
            # One call ahead at most, or the batches of a whole iteration would pile up.
            jax.block_until_ready(measured[-1:])
            networks, metrics = self._update(networks, batches, draw_key(rng), now)
            measured.append(metrics)
        rows = jax.device_get(measured)
        means = {name: float(np.mean([x[name] for x in rows])) for name in (rows or [{}])[0]}
        return state.replace(networks=networks), means | jax.tree.map(float, bonus_metrics)

    def draw(
        self, state: WindowedState, replay: Replay, rng: np.random.Generator, shape: Any
    ) -> Batch:
        td, weights = self.config.td, (1.0, 0.0)
        if state.bonus is not None:
            weights = (
                1 / float(state.bonus.unit),
                annealed(1, self.config.bonus.final_weight, self._host_progress(state)),
            )
        return replay.batch(replay.draw(rng, shape), td.steps, td.discount, weights)

    def measure(
        self, state: WindowedState, trials: Trials, key: PRNGKeyArray
    ) -> tuple[WindowedState, Metrics]:
        """The loop's compiled update. It only moves the normalisers and the noise schedule."""
        encoder, steps, acting = state.networks.encoder, trials.steps, self.config.acting
        before, after = (
            encoder.plain(self.layout.vector(x, jnp))
            for x in (steps.observation, steps.next_observation)
        )
        plain = steps._replace(observation=before, next_observation=after)
        encoder = encoder.replace(normaliser=encoder.normaliser.update(plain, trials.valid))
        frames = state.frames + trials.valid.sum()
        fallen = progress_between(frames, 0, acting.noise_frames)
        noise = acting.noise + fallen * (acting.final_noise - acting.noise)
        random = (frames < float(acting.random_frames)).astype(jnp.float32)
        whole = state.bonus_normaliser and state.bonus_normaliser.update(steps, trials.valid)
        networks = state.networks.replace(encoder=encoder)
        state = WindowedState(networks, frames, noise, random, state.bonus, whole)
        return state, {"policy/noise": noise}

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (Phase("train", self.measure, trims=True),)

    @property
    def traits(self) -> Traits:
        return Traits(self.config.context.steps > 0, self.layout.images)

    @property
    def replay_size(self) -> tuple[int, int]:
        run = self.config.run
        # At worst, every frame ends an episode.
        most = 2 * (run.frames + run.trials_per_iteration * self.spec.trial_steps)
        return min(self.config.replay.rows, most), Replay.row_bytes(self.layout)

    def new_replay(self) -> Replay:
        return Replay(self.layout, self.replay_size[0], self.config.bonus.kind != "none")

    def init(self, rng: np.random.Generator) -> WindowedState:
        config, spec = self.config, self.spec
        encoder = WindowEncoder(
            rng, self.layout, config.pixels, config.context, config.inputs, spec.action_space
        )
        networks = self.algorithm.init(rng, encoder)
        scalars = np.array([0, config.acting.noise, config.acting.random_frames > 0])
        frames, noise, random = map(parameter, scalars)
        whole = Normaliser.create(spec.observation_categories, spec.action_categories)
        bonus: Any = self.new_bonus(rng, whole)
        return WindowedState(networks, frames, noise, random, bonus, whole if bonus else None)

    def policy(self, state: WindowedState) -> WindowPolicy:
        own = (state.networks.encoder, state.networks.actor, state.exploration, state.random)
        return WindowPolicy(*own, self.config.acting.noisy_share, self.algorithm)

    def _host_progress(self, state: WindowedState) -> float:
        """`progress` as a Python number, for the loop that runs outside JAX."""
        return min(1, float(state.frames) / self.config.run.frames)

    def _calls(self, frames: int) -> int:
        waited = max(0, frames - self.config.replay.warmup_frames)
        return int(waited / (self.config.td.frames_per_update * self._per_call))

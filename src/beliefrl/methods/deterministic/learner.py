"""Learning from the replay, a little after each batch of trials."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.compiling import compile_program
from beliefrl.data.acting import draw_key
from beliefrl.data.replay import Replay, Steps
from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners.descent import Metrics
from beliefrl.learners.td3 import Networks, Pace, Updater, fresh_optimisers
from beliefrl.methods.base import Phase
from beliefrl.methods.deterministic.config import Assembly
from beliefrl.methods.deterministic.policy import WindowPolicy
from beliefrl.nets.layers import parameter
from beliefrl.nets.readers import Actor, Critic
from beliefrl.nets.senses import Senses

_UPDATES_PER_CALL = 16


class State(NamedTuple):
    networks: Networks
    frames: Float[Array, ""]
    exploration: Float[Array, ""]
    random: Float[Array, ""]


class DeterministicLearner:
    def __init__(self, assembly: Assembly, spec: Spec) -> None:
        self.assembly, self.config, self.spec = assembly, assembly.config, spec
        self.layout = assembly.layout(spec)
        self.updater = Updater(self.config.td, assembly.style)
        # On a CPU, the gradient of a convolution is over ten times slower inside a scan.
        self._per_call = 1 if self.layout.images else _UPDATES_PER_CALL
        self._program = compile_program(self._updates, donate_argnums=0)

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (Phase("train", self.measure, trims=True),)

    @property
    def replay_size(self) -> tuple[int, int]:
        run = self.config.run
        # At worst, every frame ends an episode.
        most = 2 * (run.frames + run.trials_per_iteration * self.spec.trial_steps)
        return min(self.config.replay.rows, most), Replay.row_bytes(self.layout)

    def new_replay(self) -> Replay:
        return Replay(self.layout, self.replay_size[0])

    def init(self, rng: np.random.Generator) -> State:
        config = self.config
        senses = Senses(rng, self.layout, self.assembly.pixels, config.context, config.inputs)
        actor = Actor(rng, senses, config.inputs, config.policy)
        critic = Critic(rng, senses, config.inputs, config.policy)
        followed = (actor if self.assembly.style.has_target_actor else None, critic)
        slow_actor, slow_critic = jax.tree.map(parameter, followed)
        adams = fresh_optimisers(senses, actor, critic)
        scalars = np.array([0, config.acting.noise, config.acting.random_frames > 0])
        networks = Networks(senses, actor, critic, slow_actor, slow_critic, *adams)
        return State(networks, *map(parameter, scalars))

    def policy(self, state: State) -> WindowPolicy:
        nets, share = state.networks, self.config.acting.noisy_share
        return WindowPolicy(nets.senses, nets.actor, state.exploration, state.random, share)

    def annealed(self, state: State, progress: float) -> State:
        return state._replace(frames=parameter(np.array(progress * self.config.run.frames)))

    def measure(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        """Scales and schedules. The learning is in `practise`."""
        nets, steps, acting = state.networks, trials.steps, self.config.acting
        before, after = (
            nets.senses.plain(self.layout.vector(x, jnp))
            for x in (steps.observation, steps.next_observation)
        )
        features = nets.senses.features.update(before, steps.reward, after, trials.valid)
        nets = nets._replace(senses=eqx.tree_at(lambda x: x.features, nets.senses, features))
        frames = state.frames + trials.valid.sum()
        fallen = jnp.minimum(frames / float(acting.noise_frames), 1)
        noise = acting.noise + fallen * (acting.final_noise - acting.noise)
        random = (frames < float(acting.random_frames)).astype(jnp.float32)
        return State(nets, frames, noise, random), {"policy/noise": noise}

    def practise(
        self, state: State, replay: Replay, trials: Trials, rng: np.random.Generator
    ) -> tuple[State, dict[str, float]]:
        td, nets, done = self.config.td, state.networks, self._calls(replay.frames)
        replay.add(trials)
        progress = min(1, float(state.frames) / self.config.run.frames)
        rate = np.float32(td.learning_rate * (1 - progress * (1 - td.final_rate)))
        blind_until = self.assembly.pixels.blind_frames if self.assembly.pixels else 0
        pace = Pace(rate, state.exploration, np.float32(replay.frames >= blind_until))
        measured: list[Metrics] = []
        for _ in range(self._calls(replay.frames) - done):
            places = replay.draw(rng, (self._per_call, td.batch_steps))
            batches = replay.steps(places, td.steps, td.discount)
            # One call ahead at most, or the batches of a whole iteration would pile up.
            jax.block_until_ready(measured[-1:])
            nets, metrics = self._program(nets, batches, draw_key(rng), pace)
            measured.append(metrics)
        rows = jax.device_get(measured)
        means = {name: float(np.mean([x[name] for x in rows])) for name in (rows or [{}])[0]}
        return state._replace(networks=nets), means

    def _calls(self, frames: int) -> int:
        waited = max(0, frames - self.config.replay.warmup_frames)
        return int(waited / (self.config.td.frames_per_update * self._per_call))

    def _updates(
        self, nets: Networks, batches: Steps, key_data: Array, pace: Pace
    ) -> tuple[Networks, Metrics]:
        def step(nets: Networks, drawn: Any) -> tuple[Networks, Metrics]:
            return self.updater(nets, drawn[0], drawn[1], pace)

        drawn = (batches, jax.random.split(jax.random.wrap_key_data(key_data), self._per_call))
        if self._per_call == 1:
            return step(nets, jax.tree.map(lambda leaf: leaf[0], drawn))
        nets, metrics = jax.lax.scan(step, nets, drawn)
        return nets, jax.tree.map(jnp.mean, metrics)

"""The distilled controller: from a state to a few bits, and from those to an action."""

import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.agents.policy import ContextPolicy
from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.distillation.config import DistillConfig
from beliefrl.distillation.mixture import Mixture
from beliefrl.distillation.paths import Paths, arrange
from beliefrl.distillation.relaxations import gumbel, logistic
from beliefrl.envs.spaces import action_scaling, scaled_limits
from beliefrl.envs.spec import Spec
from beliefrl.nets.distributions import combinations
from beliefrl.nets.layers import MLP, Module, parameter, relu
from beliefrl.nets.normaliser import RunningMeanStd, feature_size, one_hot_features
from beliefrl.verify.labels import Labels

MOST_LOGIT = 10.0
Code = Float[Array, "*batch code"]
"""Expression labels, function labels, `end`, `reset`, and then the learned bits."""
Choice = Float[Array, "*batch choice"]
"""A latent action, one-hot or relaxed."""


@dataclass(frozen=True, eq=False)
class Blueprint:
    """The sizes of a controller's code and actions, from its settings, family and labels."""

    config: DistillConfig
    spec: Spec
    labels: Labels

    @property
    def discrete(self) -> bool:
        return all(self.spec.action_categories)

    @property
    def choices(self) -> int:
        counts = self.spec.action_categories
        return math.prod(counts) if self.discrete else self.config.latent.actions

    @property
    def label_bits(self) -> int:
        return len(self.labels.names)

    @property
    def code_bits(self) -> int:
        return self.label_bits + self.config.latent.bits

    @property
    def visible_bits(self) -> int:
        return len(self.labels.expressions) + self.config.latent.bits

    @property
    def bit_names(self) -> list[str]:
        return [*self.labels.names, *(f"bit {i}" for i in range(self.config.latent.bits))]

    @property
    def reward_range(self) -> tuple[float, float] | None:
        """The declared range of rewards, widened to include the 0 between episodes."""
        declared = self.labels.reward_range or self.spec.reward_values or self.spec.reward_range
        return (min(0, *declared), max(0, *declared)) if declared else None

    def place_values(self) -> Float[np.ndarray, "bit action"]:
        """What each learned bit adds to a quantised action if it is set, and else takes away."""
        entries = len(self.spec.action_categories)
        digit, entry = np.divmod(np.arange(self.config.latent.bits), entries)
        return (np.eye(entries)[entry] / 2 ** (digit[:, None] + 1)).astype(np.float32)

    def last_places(self) -> Float[np.ndarray, " action"]:
        """The value of each entry's last digit: the most that a latent action may correct."""
        values = self.place_values()
        return values.min(axis=0, where=values > 0, initial=1)

    def acts(self, code: Code) -> Float[Array, "*batch"]:
        """0 in an episode's last state and in the reset state."""
        return jnp.prod(1 - code[..., self.label_bits - 2 : self.label_bits], axis=-1)

    def visible(self, code: Code) -> Float[Array, "*batch visible"]:
        """The bits that the controller reads. It must run without the user's label function."""
        parts = [code[..., : len(self.labels.expressions)], code[..., self.label_bits :]]
        return jnp.concatenate(parts, axis=-1)

    def action_table(self) -> Float[np.ndarray, "choice action"]:
        return combinations(self.spec.action_categories)

    def choice_of(self, action: Float[Array, "batch action"]) -> Float[Array, "batch choice"]:
        """The one-hot latent action of each discrete action."""
        return (action[:, None] == self.action_table()[None]).all(axis=-1).astype(jnp.float32)


class Memory(NamedTuple):
    tracked: Any
    earlier: Float[Array, "stack observation"] | None
    """The observations before this one, oldest first."""
    running: Float[Array, ""]
    """0 in the first state of an episode."""
    reward: Float[Array, ""]
    """The reward of the step into this state."""


class Controller(Policy, Module):
    """Encodes the state as a few bits and acts on those alone, so it can be model-checked."""

    tracker: ContextPolicy | None
    """A copy of a teacher with memory. Its policy inputs, belief included, are then the state."""
    moments: RunningMeanStd
    encoder: MLP
    chooser: MLP
    action_decoder: Mixture | None
    own_share: Float[Array, ""]
    """Only for training: the chance that it acts, and not the teacher."""
    blueprint: Blueprint = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, blueprint: Blueprint, tracker: ContextPolicy | None
    ) -> None:
        latent, spec, visible = blueprint.config.latent, blueprint.spec, blueprint.visible_bits
        self.blueprint, self.tracker = blueprint, tracker
        frame = feature_size(spec.observation_categories)
        latest = sum(tracker.input_sizes().values()) if tracker else frame
        size = latest + (latent.stack - 1) * frame
        self.moments, self.own_share = RunningMeanStd.unit(size), parameter(np.zeros(()))
        inputs = size + len(blueprint.labels.expressions)
        outputs = len(spec.action_categories) if latent.quantised else latent.bits
        gain = 0.1 if latent.quantised else 1.0
        self.encoder = MLP(rng, [inputs, *latent.encoder_layers, outputs], relu, gain)
        self.chooser = MLP(rng, [visible, *latent.layers, blueprint.choices], relu, 0.3)
        sizes = [visible + blueprint.choices, *latent.layers, len(spec.action_categories)]
        self.action_decoder = (
            None if blueprint.discrete else Mixture(rng, blueprint.config.action_decoder, sizes)
        )

    @property
    def description(self) -> str:
        labels, spec = self.blueprint.labels, self.blueprint.spec
        rules: list[Any] = [
            labels.definitions,
            labels.expressions,
            self.blueprint.config.latent.stack,
        ]
        if tracker := self.tracker:
            limits = (tracker.spec.max_episode_steps, tracker.spec.episodes_per_trial)
            # Named one by one, so that a setting added later leaves old hashes as they are.
            parts, reads = tracker.config, tracker.config.policy
            rules += [limits, reads.inputs, reads.standardise, reads.one_hot]
            rules += [parts.encoder and parts.encoder.widths, parts.belief and parts.belief.latent]
        return json.dumps([*rules, spec.observation_space, spec.action_space])

    def start(self) -> Memory:
        stack, size = self.blueprint.config.latent.stack, self.blueprint.spec.observation_categories
        earlier = jnp.zeros((stack - 1, len(size))) if stack > 1 else None
        return Memory(self.tracker and self.tracker.start(), earlier, jnp.zeros(()), jnp.zeros(()))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        latent = self.blueprint.config.latent
        uniform = jax.random.uniform(key, (*shape, latent.bits + self.blueprint.choices))
        of_bits = logistic(uniform[..., : latent.bits]) * latent.stochastic_embedding
        return jnp.concatenate([of_bits, gumbel(uniform[..., latent.bits :])], axis=-1)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, None]:
        bits = self.blueprint.config.latent.bits
        visible = self.embed(memory, percept.observation, noise[:bits])
        return self.action(visible, self.choose(visible, noise[bits:])), None

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        earlier, running = memory.earlier, 1 - transition.episode_end.astype(jnp.float32)
        if earlier is not None:
            earlier = self._frames(memory, transition.observation)[1:]
        tracked = self.tracker and self.tracker.observe(memory.tracked, transition)
        return Memory(tracked, earlier, running, running * transition.reward)

    def belief(self, memory: Memory) -> Belief | None:
        return self.tracker.belief(memory.tracked) if self.tracker else None

    def composition(self, memory: Memory) -> Array | None:
        return self.tracker.composition(memory.tracked) if self.tracker else None

    def expected_reward(self, belief: Belief, noise: Array, steps: Transition) -> Array | None:
        return self.tracker.expected_reward(belief, noise, steps) if self.tracker else None

    def perceive(self, memory: Memory, observation: Array) -> tuple[Array, Array]:
        """The state, and its expression labels."""
        labels, spec, tracker = self.blueprint.labels, self.blueprint.spec, self.tracker
        frames = self._frames(memory, observation)
        parts = [one_hot_features(frames, frames, spec.observation_categories).ravel()]
        if tracker is not None:
            quiet = np.zeros(tracker.belief_noise_size, np.float32)
            inputs = tracker.inputs(memory.tracked, Percept(observation), jnp.asarray(quiet))
            earlier = [parts[0][: -feature_size(spec.observation_categories)]] * (len(frames) > 1)
            parts = [*earlier, *(x for _, x in sorted(inputs.items()))]
        truths = labels.of_expressions(spec.observation_space, observation, memory.reward, jnp)
        bits = [jnp.asarray(truth, jnp.float32).reshape(1) for truth in truths]
        return jnp.concatenate(parts), jnp.concatenate(bits) if bits else jnp.zeros(0)

    def encoded(self, state: Array, labels: Array) -> Float[Array, "*batch _"]:
        """The encoder's output. `labels` starts with the expression labels."""
        count = len(self.blueprint.labels.expressions)
        inputs = [self.moments.standardise(state), *[2 * labels[..., :count] - 1] * (count > 0)]
        return self.encoder(jnp.concatenate(inputs, axis=-1))

    def logits(self, state: Array, labels: Array) -> Float[Array, "*batch bit"]:
        """The logits of the learned bits."""
        output, latent = self.encoded(state, labels), self.blueprint.config.latent
        if latent.quantised:
            return MOST_LOGIT * signed_digits(output, latent.bits)
        return MOST_LOGIT * jnp.tanh(output / MOST_LOGIT)

    def level(self, visible: Float[Array, "*batch visible"]) -> Float[Array, "*batch action"]:
        """The quantised action that the bits spell. Latent actions are corrections to it."""
        values = self.blueprint.place_values()
        return (2 * visible[..., -len(values) :] - 1) @ values

    def embed(self, memory: Memory, observation: Array, noise: Any = 0) -> Float[Array, " visible"]:
        state, labels = self.perceive(memory, observation)
        bits = (self.logits(state, labels) + noise > 0).astype(jnp.float32)
        return jnp.concatenate([labels, bits]) if labels.size else bits

    def preferences(self, visible: Float[Array, "*batch visible"]) -> Choice:
        """The logits of the latent policy."""
        return self.chooser(2 * visible - 1)

    def choose(self, visible: Float[Array, " visible"], noise: Any = 0) -> Choice:
        best = (self.preferences(visible) + noise).argmax()
        return (best == np.arange(self.blueprint.choices, dtype=np.int32)).astype(jnp.float32)

    def action(self, visible: Float[Array, " visible"], choice: Choice) -> Float[Array, " action"]:
        if self.action_decoder is None:
            return choice @ self.blueprint.action_table()
        space = self.blueprint.spec.action_space
        centre, radius, _, _ = action_scaling(space)
        mean = self.action_decoder.mean(action_context(visible, choice))
        if self.blueprint.config.latent.quantised:
            mean = self.level(visible) + jnp.clip(mean, -1, 1) * self.blueprint.last_places()
        if np.dtype(space["dtype"]).kind != "f":
            # Here and not by each caller, so that a tracker always remembers the same action.
            mean = (jnp.floor(centre + radius * mean + 0.5) - centre) / radius
        return jnp.clip(mean, *scaled_limits(space))

    def paths(self, trials: Trials) -> Paths:
        """`trials.extras`, if there are any, is the teacher's advice."""

        def step(memory: Memory, taken: Transition) -> Any:
            unended = taken._replace(terminated=jnp.array(False), truncated=jnp.array(False))
            seen = (
                self.perceive(memory, taken.observation),
                self.perceive(self.observe(memory, unended), taken.next_observation),
            )
            return self.observe(memory, taken), seen

        steps, one = trials.steps, jnp.ones((*trials.valid.shape, 1))
        seen = jax.vmap(lambda steps: jax.lax.scan(step, self.start(), steps)[1])(steps)
        called = trials.info.get("labels", jnp.zeros((*trials.valid.shape, 2, 0)))
        before, after = (
            (state, jnp.concatenate([labels, called[:, :, side], side * one, one], axis=-1))
            for side, (state, labels) in enumerate(seen)
        )
        done = (
            steps.action,
            steps.action if trials.extras is None else trials.extras,
            steps.reward,
        )
        undone = jax.tree.map(jnp.zeros_like, done)
        episodes = self.blueprint.spec.episodes_per_trial
        paths = Paths(*arrange(trials, (*before, *done), (*after, *undone), episodes))
        # The last label marked the places that hold a state; the others are the reset state.
        return paths._replace(labels=paths.labels.at[..., -1].set(1 - paths.labels[..., -1]))

    def _frames(self, memory: Memory, observation: Array) -> Float[Array, "stack observation"]:
        """The stack of observations. An episode's first one is repeated to fill it."""
        if memory.earlier is None:
            return observation[None]
        earlier = jnp.where(memory.running > 0, memory.earlier, observation[None])
        return jnp.concatenate([earlier, observation[None]])


def signed_digits(x: Float[Array, "*batch entry"], count: int) -> Float[Array, "*batch bit"]:
    """1 or -1 for the binary digits of numbers from -1 to 1: the first of each, then the second."""
    digits = []
    for _ in range(math.ceil(count / x.shape[-1])):
        digits.append(jnp.where(x > 0, 1.0, -1.0))
        x = 2 * x - digits[-1]
    return jnp.concatenate(digits, axis=-1)[..., :count]


def action_context(visible: Float[Array, "*batch visible"], choice: Choice) -> Array:
    return jnp.concatenate([2 * visible - 1, choice], axis=-1)


def every_action_context(visible: Float[Array, "batch visible"], choices: int) -> Array:
    """`action_context` of each latent action, along a second axis."""
    every = jnp.broadcast_to(jnp.eye(choices), (len(visible), choices, choices))
    return action_context(jnp.repeat(visible[:, None], choices, axis=1), every)

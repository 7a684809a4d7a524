"""What a policy knows when it acts: the state, the clock, its belief and any privileged inputs."""

import math
from abc import abstractmethod
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Belief, Percept, Policy
from beliefrl.data.trials import Transition, Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import decoder_input
from beliefrl.learners.decoding import Decoders
from beliefrl.methods.parts import ContextParts
from beliefrl.nets.encoder import Encoder, Recurrent, progress
from beliefrl.nets.features import Features
from beliefrl.nets.inputs import SITUATION
from beliefrl.nets.layers import relu
from beliefrl.nets.moments import Moments
from beliefrl.nets.subtasks import MixtureHeads

Inputs = dict[str, Float[Array, "*batch _"]]


class Memory(NamedTuple):
    hidden: Float[Array, "*batch hidden"] | None
    clock: Float[Array, "*batch 2"]
    """Steps into the episode, and episodes into the trial."""
    own: Float[Array, "*batch own"] | None = None
    """The state of the policy's own memory, if that is apart from the encoder."""
    core: Any = None
    """That of its levels and their stores, if it has any."""
    reward: Float[Array, "*batch 1"] | None = None
    """The last one, if progress is read."""


class ContextPolicy(Policy):
    """A subclass adds the network that turns the inputs into an action."""

    features: Features
    input_moments: dict[str, Moments]
    encoder: Encoder | None
    decoders: Decoders | None
    own_memory: Recurrent | None
    assembly: ContextParts = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, assembly: ContextParts, spec: Spec) -> None:
        self.assembly, self.spec = assembly, spec
        observations = spec.observation_categories
        if not assembly.policy.one_hot:
            observations = (0,) * len(observations)
        self.features = Features.create(observations, spec.action_categories)
        self.encoder = self.decoders = self.own_memory = None
        sizes = self.features.sizes
        if assembly.encoder is not None:
            hidden, latent = assembly.encoder.hidden_size, assembly.encoder.latent_size
            self.encoder = Encoder(rng, assembly.encoder, sizes, spec.trial_steps, assembly.mixture)
            if assembly.decoder is not None and assembly.belief is not None:
                decoded = 2 * latent if assembly.belief.latent == "deterministic" else latent
                self.decoders = Decoders(rng, assembly.decoder, spec, decoded, sizes, hidden)
        if assembly.memory is not None:
            self.own_memory = Recurrent(rng, assembly.memory, sizes, spec.trial_steps)
        self.input_moments = {
            name: Moments.unit(size)
            for name, size in self.input_sizes().items()
            if name in assembly.policy.standardise and name not in SITUATION
        }

    def input_sizes(self) -> dict[str, int]:
        assembly, spec = self.assembly, self.spec
        sizes = {"state": self.features.sizes["state"], "clock": 2}
        sizes |= {"task": spec.task_size, "exact_belief": spec.exact_belief_size}
        if assembly.encoder is not None:
            latent = assembly.encoder.latent_size
            sizes |= {"belief": 2 * latent, "readout": 2 * latent, "sample": latent}
            sizes["memory"] = (assembly.memory or assembly.encoder).hidden_size
        if assembly.mixture is not None:
            sizes["composition"] = assembly.mixture.subtasks
        if assembly.decoder is not None:
            sizes["reward_map"] = math.prod(assembly.decoder.head_counts(spec))
        return {name: sizes[name] for name in assembly.policy.inputs}

    @property
    def privileges(self) -> tuple[str, ...]:
        return tuple(x for x in ("task", "exact_belief") if x in self.assembly.policy.inputs)

    def start(self) -> Memory:
        hidden, own = (
            jnp.zeros(x.gru.size) if x else None for x in (self.encoder, self.own_memory)
        )
        reads = any(x and x.reads_progress for x in (self.encoder, self.own_memory))
        return Memory(hidden, jnp.zeros(2), own, reward=jnp.zeros(1) if reads else None)

    @abstractmethod
    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array: ...

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        """The action's noise, then a mixture's, then that of a sample if the policy reads one."""
        if not self.belief_noise_size:
            return self.action_noise(key, shape)
        action_key, latent_key = jax.random.split(key)
        latent_noise = jax.random.normal(latent_key, (*shape, self._sample_size))
        gumbel = jax.random.gumbel(jax.random.fold_in(latent_key, 1), (*shape, self._subtasks))
        return jnp.concatenate([self.action_noise(action_key, shape), gumbel, latent_noise], -1)

    def for_action(self, noise: Array) -> Array:
        return noise[..., : noise.shape[-1] - self.belief_noise_size]

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        ended = transition.episode_end
        step, episode = (jnp.broadcast_to(unit, memory.clock.shape) for unit in jnp.eye(2))
        clock = jnp.where(ended[..., None], memory.clock * episode + episode, memory.clock + step)
        if self.encoder is None or memory.hidden is None:
            return Memory(None, clock)
        inputs = self.features.of_step(*transition[:4])
        own = reward = None
        if memory.reward is not None:
            before = self.features.reward_moments.standardise(memory.reward)
            inputs["progress"] = progress(inputs["reward"], before, memory.clock[..., 0] == 0)
            reward = transition.reward[..., None]
        if self.own_memory is not None and memory.own is not None:
            own = self.own_memory.step(memory.own, inputs, ended)
        return Memory(self.encoder.step(memory.hidden, inputs, ended), clock, own, reward=reward)

    def inputs(self, memory: Memory, percept: Percept, noise: Array) -> Inputs:
        """The chosen inputs, before `scaled`, for any leading axes."""
        limits = jnp.array([self.spec.max_episode_steps, self.spec.episodes_per_trial])
        # An agent in use may outlast its trial; the clock then stays where training ended.
        limits = jnp.broadcast_to(limits, memory.clock.shape)
        available = {
            "state": self.features.state(percept.observation),
            "clock": (2 * jnp.minimum(memory.clock, limits - 1) + 1) / limits - 1,
            "task": percept.task,
            "exact_belief": percept.exact_belief,
        }
        chosen = self.assembly.policy.inputs
        if self.encoder is not None and memory.hidden is not None:
            gumbel = noise[..., -self.belief_noise_size :][..., : self._subtasks]
            mean, log_std = self.encoder.belief(memory.hidden, gumbel)
            belief = jnp.concatenate([mean, 2 * log_std], axis=-1)
            available |= {"belief": belief, "readout": relu(belief)}
            available["memory"] = memory.hidden if memory.own is None else memory.own
            available["composition"] = self.composition(memory)
            if "sample" in chosen:
                available["sample"] = mean + jnp.exp(log_std) * noise[..., -self._sample_size :]
            if "reward_map" in chosen:
                assert self.assembly.belief and self.decoders and self.decoders.reward
                latent = decoder_input(self.assembly.belief, mean, log_std, jnp.zeros_like(mean))
                available["reward_map"] = self.decoders.reward.reward_map(
                    self.decoders.dispersed(latent)
                )
        return {name: x for name, x in available.items() if name in chosen and x is not None}

    def scaled(self, inputs: Inputs) -> Inputs:
        return inputs | {
            name: m.standardise(inputs[name]) for name, m in self.input_moments.items()
        }

    def without_history(self, memory: Memory) -> Memory | None:
        return None if memory.hidden is None else self.start()._replace(clock=memory.clock)

    def belief(self, memory: Memory) -> Belief | None:
        if self.encoder is None or self.decoders is None or memory.hidden is None:
            return None
        mean, log_std = self.encoder.belief(memory.hidden)
        return Belief(mean, jnp.exp(log_std))

    def composition(self, memory: Memory) -> Array | None:
        if self.encoder is None or not isinstance(self.encoder.heads, MixtureHeads):
            return None
        assert memory.hidden is not None
        return self.encoder.heads.composition(memory.hidden)

    def expected_reward(self, belief: Belief, noise: Array, steps: Transition) -> Array | None:
        if self.assembly.belief is None or self.decoders is None or self.decoders.reward is None:
            return None
        mean, std = (jnp.broadcast_to(x, noise.shape) for x in belief)
        latent = decoder_input(self.assembly.belief, mean, jnp.log(std), noise)
        return self.decoders.expected_reward(latent, steps, self.features).mean(axis=0)

    def percept(self, trials: Trials, *, after: bool = False) -> Percept:
        """What it was shown at each step, or would be in the true state after it."""
        task = None
        if "task" in self.privileges:
            shape = (*trials.valid.shape, trials.task.shape[1])
            task = jnp.broadcast_to(trials.task[:, None], shape)
        if after:
            return Percept(
                trials.steps.next_observation, task, trials.info.get("next_exact_belief")
            )
        return Percept(trials.steps.observation, task, trials.info.get("exact_belief"))

    def measuring_steps(self, trials: Trials) -> Self:
        steps = trials.steps
        features = self.features.update(
            steps.observation, steps.reward, steps.next_observation, trials.valid
        )
        return self.replace(features=features)

    def measuring_inputs(self, inputs: Inputs, valid: Array, ignored: tuple[str, ...] = ()) -> Self:
        moments = {
            name: moments if name in ignored else moments.update(inputs[name], valid)
            for name, moments in self.input_moments.items()
        }
        return self.replace(input_moments=moments)

    def replace(self, **fields: Any) -> Self:
        return eqx.tree_at(
            lambda p: [getattr(p, name) for name in fields], self, [*fields.values()]
        )

    @property
    def belief_noise_size(self) -> int:
        return self._subtasks + self._sample_size

    @property
    def _subtasks(self) -> int:
        return self.assembly.mixture.subtasks if self.assembly.mixture else 0

    @property
    def _sample_size(self) -> int:
        return self.input_sizes().get("sample", 0)

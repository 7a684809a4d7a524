"""A policy on any choice of state, clock, learned belief and privileged inputs."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.acting import Belief, Percept, Policy
from beliefrl.data.trials import Transition
from beliefrl.envs.spaces import action_scaling
from beliefrl.envs.spec import Spec
from beliefrl.learners.belief import decoder_input
from beliefrl.learners.decoding import Decoders
from beliefrl.methods.onpolicy.config import Assembly
from beliefrl.nets.actor_critic import SITUATION, ActorCritic
from beliefrl.nets.encoder import Encoder
from beliefrl.nets.features import Features, feature_size
from beliefrl.nets.layers import relu
from beliefrl.nets.moments import Moments

Inputs = dict[str, Float[Array, "*batch _"]]


class Memory(NamedTuple):
    hidden: Float[Array, "*batch hidden"] | None
    clock: Float[Array, "*batch 2"]
    """Steps into the episode, and episodes into the trial."""


class Notes(NamedTuple):
    """What PPO needs in order to replay a decision."""

    memory: Memory
    noise: Float[Array, "*batch noise"]
    sampled_action: Float[Array, "*batch action"]
    """Before clipping."""
    log_prob: Float[Array, "*batch"]


class ContextPolicy(Policy):
    features: Features
    input_moments: dict[str, Moments]
    encoder: Encoder | None
    decoders: Decoders | None
    actor_critic: ActorCritic
    assembly: Assembly = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, assembly: Assembly, spec: Spec) -> None:
        self.assembly, self.spec = assembly, spec
        observations = spec.observation_categories
        if not assembly.policy.one_hot:
            observations = (0,) * len(observations)
        self.features = Features.create(observations, spec.action_categories)
        step_sizes = self.features.sizes
        sizes = {"state": step_sizes["state"], "clock": 2}
        sizes |= {"task": spec.task_size, "exact_belief": spec.exact_belief_size}
        self.encoder = self.decoders = None
        if assembly.encoder is not None:
            self.encoder = Encoder(rng, assembly.encoder, step_sizes, spec.trial_steps)
            latent = assembly.encoder.latent_size
            sizes |= {"belief": 2 * latent, "readout": 2 * latent, "sample": latent}
            sizes["memory"] = assembly.encoder.hidden_size
            if assembly.decoder is not None and assembly.belief is not None:
                decoded = 2 * latent if assembly.belief.latent == "deterministic" else latent
                self.decoders = Decoders(rng, assembly.decoder, spec, decoded, step_sizes)
                sizes["reward_map"] = math.prod(assembly.decoder.head_counts(spec))
        sizes = {name: sizes[name] for name in assembly.policy.inputs}
        self.input_moments = {
            name: Moments.unit(size)
            for name, size in sizes.items()
            if name in assembly.policy.standardise and name not in SITUATION
        }
        self.actor_critic = ActorCritic(rng, assembly.policy, sizes, spec.action_categories)

    @property
    def privileges(self) -> tuple[str, ...]:
        return tuple(x for x in ("task", "exact_belief") if x in self.assembly.policy.inputs)

    def start(self) -> Memory:
        hidden = None if self.encoder is None else jnp.zeros(self.encoder.gru.size)
        return Memory(hidden, jnp.zeros(2))

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        """The action's noise, then that of the belief's sample if the policy reads one."""
        draw = jax.random.gumbel if all(self.spec.action_categories) else jax.random.normal
        if self.encoder is None or "sample" not in self.assembly.policy.inputs:
            return draw(key, (*shape, self._action_noise))
        action_key, latent_key = jax.random.split(key)
        latent_noise = jax.random.normal(latent_key, (*shape, self.encoder.latent_size))
        return jnp.concatenate([draw(action_key, (*shape, self._action_noise)), latent_noise], -1)

    def act(self, memory: Memory, percept: Percept, noise: Array) -> tuple[Array, Notes]:
        distribution, _ = self.actor_critic(self.scaled(self.inputs(memory, percept, noise)))
        sampled = distribution.sample(noise[: self._action_noise])
        centre, radius, low, high = action_scaling(self.spec.action_space)
        action = jnp.clip(sampled, (low - centre) / radius, (high - centre) / radius)
        return action, Notes(memory, noise, sampled, distribution.log_prob(sampled))

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        ended = transition.episode_end
        step, episode = (jnp.broadcast_to(unit, memory.clock.shape) for unit in jnp.eye(2))
        clock = jnp.where(ended[..., None], memory.clock * episode + episode, memory.clock + step)
        if self.encoder is None or memory.hidden is None:
            return Memory(None, clock)
        inputs = self.features.of_step(*transition[:4])
        return Memory(self.encoder.step(memory.hidden, inputs, ended), clock)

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
            mean, log_std = self.encoder.belief(memory.hidden)
            belief = jnp.concatenate([mean, 2 * log_std], axis=-1)
            available |= {"belief": belief, "readout": relu(belief), "memory": memory.hidden}
            if "sample" in chosen:
                available["sample"] = mean + jnp.exp(log_std) * noise[..., self._action_noise :]
            if "reward_map" in chosen:
                assert self.assembly.belief and self.decoders and self.decoders.reward
                latent = decoder_input(self.assembly.belief, mean, log_std, jnp.zeros_like(mean))
                available["reward_map"] = self.decoders.reward.reward_map(latent)
        return {name: x for name, x in available.items() if name in chosen and x is not None}

    def scaled(self, inputs: Inputs) -> Inputs:
        return inputs | {
            name: m.standardise(inputs[name]) for name, m in self.input_moments.items()
        }

    def without_history(self, memory: Memory) -> Memory | None:
        return None if memory.hidden is None else memory._replace(hidden=self.start().hidden)

    def belief(self, memory: Memory) -> Belief | None:
        if self.encoder is None or self.decoders is None or memory.hidden is None:
            return None
        mean, log_std = self.encoder.belief(memory.hidden)
        return Belief(mean, jnp.exp(log_std))

    def expected_reward(self, belief: Belief, noise: Array, steps: Transition) -> Array | None:
        if self.assembly.belief is None or self.decoders is None or self.decoders.reward is None:
            return None
        mean, std = (jnp.broadcast_to(x, noise.shape) for x in belief)
        latent = decoder_input(self.assembly.belief, mean, jnp.log(std), noise)
        return self.decoders.reward.expected_reward(latent, steps, self.features).mean(axis=0)

    @property
    def _action_noise(self) -> int:
        return feature_size(self.spec.action_categories)

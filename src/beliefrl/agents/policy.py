"""What a policy knows when it acts: the state, the clock, and its belief about the task."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from beliefrl.agents.config import AgentConfig
from beliefrl.belief.encoder import HistoryEncoder, reward_delta
from beliefrl.belief.model import BeliefModel, LossTerm, as_vector
from beliefrl.core.method import Metrics
from beliefrl.core.policy import Belief, Percept, Policy
from beliefrl.core.trials import Transition, Trials
from beliefrl.envs.spaces import MASK
from beliefrl.envs.spec import Spec
from beliefrl.nets.inputs import SITUATION
from beliefrl.nets.keyed import Tables
from beliefrl.nets.layers import Module, relu
from beliefrl.nets.normaliser import Inputs, Normaliser, RunningMeanStd
from beliefrl.nets.parts import Weighted
from beliefrl.rl.bonus import Surprise
from beliefrl.rl.optimiser import Adam, AdamState, Params, annealed, descend


class Memory(NamedTuple):
    hidden: Float[Array, "*batch hidden"] | None
    """The belief model's summary of the history."""
    clock: Float[Array, "*batch 2"]
    """Steps into the episode, and episodes into the trial."""
    own: Float[Array, "*batch own"] | None = None
    """The summary in the policy's own memory, if it has one beside the belief model's."""
    core: Any = None
    """State of BIMRL's recurrent levels and memories; None for other methods."""
    reward: Float[Array, "*batch 1"] | None = None
    """The last reward, if a memory reads the change in it."""
    carry: PyTree = None
    own_carry: PyTree = None
    tables: Tables | None = None
    """The slots of a keyed memory."""
    action: Float[Array, "*batch action"] | None = None
    """The last action, if its rate of change is limited."""


class ContextPolicy(Policy, Module):
    """Keeps a belief up to date, and offers it to the actor with the other `policy.inputs`.

    A subclass adds the actor: PPO's, DQN's or SAC's.
    """

    stored_as: ClassVar = {"normaliser": "features", "belief_model": ""}
    normaliser: Normaliser
    input_moments: dict[str, RunningMeanStd]
    belief_model: BeliefModel | None
    own_memory: HistoryEncoder | None
    config: Any = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, config: AgentConfig, spec: Spec) -> None:
        self.config, self.spec = config, spec
        self.normaliser = Normaliser.for_family(spec, config.policy.one_hot)
        widths, self.own_memory = self.normaliser.sizes, None
        self.belief_model = config.belief_model(rng, widths, spec) if config.encoder else None
        if config.memory and self.belief_model:
            encoded = self.belief_model.observation_encoder.size
            self.own_memory = config.history_encoder(rng, config.memory, widths, encoded, spec)
        self.input_moments = {
            name: RunningMeanStd.unit(size)
            for name, size in self.input_sizes().items()
            if name in config.policy.standardise and name not in SITUATION
        }

    def start(self) -> Memory:
        if self.belief_model is None:
            return Memory(None, jnp.zeros(2))
        carry, hidden = self.belief_model.history.start()
        own_carry, own = self.own_memory.start() if self.own_memory else (None, None)
        reads = any(x and x.progress_embedding for x in (self.config.encoder, self.config.memory))
        reward = jnp.zeros(1) if reads else None
        return Memory(hidden, jnp.zeros(2), own, None, reward, carry, own_carry)

    def observe(self, memory: Memory, transition: Transition) -> Memory:
        ended, (step, episode) = transition.episode_end, jnp.eye(2)
        if self.spec.continuing:
            # A window's end is no event, and the clock only tells the first step from the rest.
            ended, clock = jnp.zeros_like(ended), step
        else:
            clock = jnp.where(ended, memory.clock * episode + episode, memory.clock + step)
        if self.belief_model is None or memory.hidden is None:
            return Memory(None, clock)
        inputs = self.belief_model.read(self.normaliser, transition)
        own_carry = own = reward = None
        flags = memory.clock[0] == 0, ended
        if memory.reward is not None:
            before = self.normaliser.reward_moments.standardise(memory.reward)
            inputs["progress"] = reward_delta(inputs["reward"], before, flags[0])
            reward = transition.reward[None]
        if self.own_memory is not None and memory.own is not None:
            own_carry, own = self.own_memory.step(memory.own_carry, memory.own, inputs, *flags)
        carry, hidden = self.belief_model.history.step(memory.carry, memory.hidden, inputs, *flags)
        return Memory(hidden, clock, own, None, reward, carry, own_carry)

    def inputs(self, memory: Memory, percept: Percept, noise: Array) -> Inputs:
        """The chosen inputs, before `scaled`, and any action mask; for any leading axes."""
        limits = jnp.array([self.spec.max_episode_steps, self.spec.episodes_per_trial])
        # An agent in use may outlast its trial; the clock then stays where training ended.
        limits = jnp.broadcast_to(limits, memory.clock.shape)
        available = {
            "state": self.normaliser.state(percept.observation),
            "clock": (2 * jnp.minimum(memory.clock, limits - 1) + 1) / limits - 1,
            "task": percept.task,
            "exact_belief": percept.exact_belief,
        }
        model, chosen = self.belief_model, self.config.policy.inputs
        if model is not None and memory.hidden is not None:
            gumbel = noise[..., -self.belief_noise_size :][..., : self.config.subtasks]
            belief = model.posterior(memory.hidden, gumbel)
            available["state"] = model.encode(self.normaliser, percept.observation)
            available["belief"] = vector = as_vector(belief)
            available["readout"] = relu(vector)  # RL²'s hidden layer on its memory
            available["memory"] = memory.hidden if memory.own is None else memory.own
            available["composition"] = self.composition(memory)
            if "sample" in chosen:
                available["sample"] = model.latent(belief, noise[..., -self._sample_size :])
            if "reward_map" in chosen:
                available["reward_map"] = model.terms["reward"].reward_map(
                    model, model.latent(belief)
                )
        inputs = {name: x for name, x in available.items() if name in chosen and x is not None}
        if self.spec.mask is not None:
            inputs[MASK] = percept.observation[..., self.spec.mask]
        return inputs

    def scaled(self, inputs: Inputs) -> Inputs:
        return inputs | {
            name: m.standardise(inputs[name]) for name, m in self.input_moments.items()
        }

    def input_sizes(self) -> dict[str, int]:
        config, spec = self.config, self.spec
        sizes = {
            "state": self.normaliser.sizes["state"],
            "clock": 2,
            "composition": config.subtasks,
        }
        sizes |= {"task": spec.task_size, "exact_belief": spec.exact_belief_size}
        if (model := self.belief_model) is not None:
            latent = model.posterior.size
            sizes |= {"belief": 2 * latent, "readout": 2 * latent, "sample": latent}
            sizes["state"] = model.observation_encoder.size
            sizes["memory"] = (self.own_memory or model.history).size
        if config.decoder is not None:
            sizes["reward_map"] = math.prod(config.decoder.head_counts(spec))
        return {name: sizes[name] for name in config.policy.inputs}

    @property
    def privileges(self) -> tuple[str, ...]:
        return tuple(x for x in ("task", "exact_belief") if x in self.config.policy.inputs)

    @abstractmethod
    def action_noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array: ...

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*shape noise"]:
        """Noise for the action, then for a mixture's composition, then for a latent sample."""
        if not self.belief_noise_size:
            return self.action_noise(key, shape)
        action_key, latent_key = jax.random.split(key)
        latent_noise = jax.random.normal(latent_key, (*shape, self._sample_size))
        gumbel = jax.random.gumbel(
            jax.random.fold_in(latent_key, 1), (*shape, self.config.subtasks)
        )
        return jnp.concatenate([self.action_noise(action_key, shape), gumbel, latent_noise], -1)

    def for_action(self, noise: Array) -> Array:
        return noise[..., : noise.shape[-1] - self.belief_noise_size]

    def without_history(self, memory: Memory) -> Memory | None:
        return None if memory.hidden is None else self.start()._replace(clock=memory.clock)

    def belief(self, memory: Memory) -> Belief | None:
        if self.belief_model is None or self.config.belief is None or memory.hidden is None:
            return None
        mean, log_std = self.belief_model.posterior(memory.hidden)
        return Belief(mean, jnp.exp(log_std))

    def composition(self, memory: Memory) -> Array | None:
        if self.belief_model is None or memory.hidden is None:
            return None
        return self.belief_model.posterior.composition(memory.hidden)

    def expected_reward(self, belief: Belief, noise: Array, steps: Transition) -> Array | None:
        if (model := self.belief_model) is None or "reward" not in model.terms:
            return None
        mean, std = (jnp.broadcast_to(x, noise.shape) for x in belief)
        latent = model.latent((mean, jnp.log(std)), noise)
        return model.terms["reward"].expected(model, self.normaliser, latent, steps).mean(axis=0)

    def surprise(self, memory: Memory, steps: Transition) -> Surprise | None:
        """Prediction errors for the curiosity bonus, from the memory before each step."""
        if self.config.bonus.kind != "curiosity":
            return None
        # Each step becomes a trial of its own, with one belief.
        alone = jax.tree.map(lambda leaf: leaf.reshape(-1, 1, *leaf.shape[2:]), (memory, steps))
        errors = self.prediction_errors(*alone)
        return Surprise({name: x.reshape(steps.reward.shape) for name, x in errors.items()})

    def prediction_errors(self, memory: Memory, steps: Transition) -> dict[str, Array]:
        model = self.belief_model
        assert model is not None and memory.hidden is not None
        latent = model.latent(model.posterior(memory.hidden))
        whole = jnp.ones((len(steps[0]), 1, 1))
        return {
            name: model.terms[name].errors(model, self.normaliser, latent, steps, whole)
            for name in ("reward", "state")
            if name in model.terms
        }

    def percept(self, trials: Trials, *, after: bool = False) -> Percept:
        """The percept at each step, or with `after` that of the true next state."""
        task = None
        if "task" in self.privileges:
            shape = (*trials.valid.shape, trials.task.shape[1])
            task = jnp.broadcast_to(trials.task[:, None], shape)
        if after:
            return Percept(
                trials.steps.next_observation, task, trials.info.get("next_exact_belief")
            )
        return Percept(trials.steps.observation, task, trials.info.get("exact_belief"))

    def with_step_moments(self, trials: Trials) -> Self:
        return self.replace(normaliser=self.normaliser.update(trials.steps, trials.valid))

    def with_input_moments(
        self, inputs: Inputs, valid: Array, ignored: tuple[str, ...] = ()
    ) -> Self:
        moments = {
            name: moments if name in ignored else moments.update(inputs[name], valid)
            for name, moments in self.input_moments.items()
        }
        return self.replace(input_moments=moments)

    @property
    def vae_params(self) -> Params:
        """The networks that the belief model's loss trains."""
        assert self.belief_model is not None
        return {"encoder": self.belief_model.encoder, "decoder": self.belief_model.terms}

    def with_params(self, params: Params) -> Self:
        """A copy with these networks, keyed as in `vae_params` and `ppo_params`."""
        fields, model = dict(params), self.belief_model
        # PPO trains the encoder as "memory", so that its two gradients are reported apart.
        if model and (encoder := fields.pop("encoder", None) or fields.pop("memory", None)):
            model = model.with_encoder(encoder).replace(terms=fields.pop("decoder", model.terms))
        return self.replace(belief_model=model, **fields)

    def belief_losses(self, trials: Trials, key: PRNGKeyArray) -> Weighted:
        model = self.belief_model
        assert model is not None
        more = [x for x in self.vae_params.values() if isinstance(x, LossTerm)]
        return model.losses(self.normaliser, trials, model.draw(trials, key), more)

    @property
    def belief_noise_size(self) -> int:
        return self.config.subtasks + self._sample_size

    @property
    def _sample_size(self) -> int:
        return self.input_sizes().get("sample", 0)


P = TypeVar("P", bound=ContextPolicy)


def vae_update(
    policy: P, adam: AdamState, batches: Trials, progress: Array, key: PRNGKeyArray
) -> tuple[P, AdamState, Metrics]:
    """One step of the belief model on each of the stacked batches of trials."""

    def loss(params: Params, drawn: tuple[Trials, PRNGKeyArray]) -> tuple[Array, Metrics]:
        terms = policy.with_params(params).belief_losses(*drawn)
        total = jnp.stack([weight * x for weight, x in terms.values()]).sum()
        return total, {name: x for name, (_, x) in terms.items()}

    config, drawn = policy.config.belief, (batches, jax.random.split(key, len(batches.valid)))
    options = Adam(
        annealed(config.learning_rate, config.final_rate, progress), config.max_grad_norm
    )
    params, adam, metrics = descend(loss, policy.vae_params, adam, drawn, options)
    return policy.with_params(params), adam, metrics

"""One iteration of an on-policy agent: PPO, then the running scales, then the belief model."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.buffer import TrialBuffer
from beliefrl.data.trials import Trials
from beliefrl.envs.spec import Spec
from beliefrl.learners import ppo
from beliefrl.learners.belief import train_belief
from beliefrl.learners.descent import AdamState, Metrics, adam_state
from beliefrl.methods.base import Phase
from beliefrl.methods.context import Inputs
from beliefrl.methods.onpolicy.config import Assembly, OnPolicyConfig
from beliefrl.methods.onpolicy.policy import PPOPolicy
from beliefrl.methods.virtual.base import VirtualTrials, as_felt, real_trials
from beliefrl.nets.inputs import FROM_ENCODER
from beliefrl.nets.layers import parameter
from beliefrl.nets.moments import Moments


class BeliefState(NamedTuple):
    adam: AdamState
    buffer: TrialBuffer
    task_moments: Moments


class State(NamedTuple):
    policy: PPOPolicy
    adam: AdamState
    return_moments: Moments
    belief: BeliefState | None
    frames: Float[Array, ""]
    """Only for annealing; the loop keeps the exact count."""
    virtual: VirtualTrials | None = None


class OnPolicyLearner:
    def __init__(self, config: OnPolicyConfig, spec: Spec) -> None:
        self.assembly, self.spec = Assembly(**vars(config)), spec
        self.assembly.check(spec)

    @property
    def phases(self) -> tuple[Phase, ...]:
        belief = self.assembly.belief
        return (
            # No network learns from the first batch: nothing is known of the scales until then.
            Phase("measure", self.measure, until_frames=1),
            Phase("pretrain", self.pretrain, until_frames=belief.pretrain_frames if belief else 0),
            Phase("train", self.update),
        )

    def init(self, rng: np.random.Generator) -> State:
        policy, belief = PPOPolicy(rng, self.assembly, self.spec), None
        batch = self.assembly.run.trials_per_iteration
        if self.assembly.belief is not None:
            capacity = batch * math.ceil(self.assembly.belief.buffer_trials / batch)
            belief = BeliefState(
                adam_state({"encoder": policy.encoder, "decoder": policy.decoders}),
                TrialBuffer.empty(self.spec, capacity),
                Moments.unit(self.spec.task_size),
            )
        adam = adam_state(self._ppo_parts(policy))
        virtual = None
        if self.assembly.virtual is not None and self.assembly.imagines:
            virtual = VirtualTrials.create(self.assembly.virtual, policy, batch)
        return State(policy, adam, Moments.unit(1), belief, parameter(np.zeros(())), virtual)

    def imagination(self, state: State) -> VirtualTrials | None:
        return state.virtual

    def policy(self, state: State) -> PPOPolicy:
        return state.policy

    def measure(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # The encoder read this batch unscaled, so what it made of it depends on the user's units.
        return _absorb(state, trials, ignored=FROM_ENCODER), {}

    def pretrain(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return self._train_belief(_absorb(state, trials), key)

    def update(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        policy_key, belief_key = jax.random.split(key)
        # Real rewards alone set the scale, even those that a virtual trial left unused.
        returns = ppo.track_returns(self.assembly.ppo, state.return_moments, trials)
        # PPO uses the scales that the batch was collected with, so its ratios start at exactly 1.
        parts, adam, metrics = self._train_policy(state, as_felt(trials), returns, policy_key)
        state = _absorb(state, trials)
        if (virtual := state.virtual) is not None:
            metrics["virtual/ratio"] = virtual.ratio
            metrics["virtual/share"] = 1 - real_trials(trials).mean()
            ratio = virtual.config.ratio(self._progress(state))
            virtual = virtual.after(state.policy, trials, ratio, jax.random.fold_in(policy_key, 1))
            state = state._replace(virtual=virtual)
        state = state._replace(policy=_with(state.policy, parts), adam=adam, return_moments=returns)
        state, belief_metrics = self._train_belief(state, belief_key)
        return state, metrics | belief_metrics

    def targets(self, policy: PPOPolicy, trials: Trials, returns: Moments) -> ppo.Batch:
        """The batch for PPO, with axes (trial, time)."""
        inputs = policy.scaled(_inputs_when_acting(policy, trials))
        _, value = policy.actor_critic(inputs)
        final_value = None
        if self.assembly.bootstraps:
            memory = policy.observe(trials.extras.memory, trials.steps)
            percept = policy.percept(trials, after=True)
            final_inputs = policy.inputs(memory, percept, trials.extras.noise)
            _, final_value = policy.actor_critic(policy.scaled(final_inputs))
        steps_left = self.spec.max_episode_steps - 1 - trials.extras.memory.clock[..., 0]
        advantage, target = ppo.estimate(
            self.assembly.ppo, trials, returns, value, final_value, steps_left
        )
        action, log_prob = trials.extras.sampled_action, trials.extras.log_prob
        return ppo.Batch(inputs, action, log_prob, value, advantage, target, trials.valid)

    def _train_policy(
        self, state: State, trials: Trials, returns: Moments, key: PRNGKeyArray
    ) -> tuple[dict[str, Any], AdamState, Metrics]:
        batch = self.targets(state.policy, trials, returns)

        def from_inputs(parts: dict[str, Any], inputs: Inputs) -> Any:
            return parts["policy"](inputs)

        def from_history(parts: dict[str, Any], trials: Trials) -> Any:
            policy, notes = _with(state.policy, parts), trials.extras
            history = (policy.features.of_step(*trials.steps[:4]), trials.steps.episode_end)
            unrolled = {
                field: parts[name].unroll(*history)[:, :-1]
                for name, field in (("memory", "hidden"), ("own_memory", "own"))
                if name in parts
            }
            memory = notes.memory._replace(**unrolled)
            inputs = policy.inputs(memory, policy.percept(trials), notes.noise)
            return policy.actor_critic(policy.scaled(inputs))

        if self.assembly.is_recurrent:
            evaluate, batch = from_history, batch._replace(inputs=trials)
        else:
            evaluate = from_inputs  # type: ignore[assignment]
            batch = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), batch)
        parts, progress = self._ppo_parts(state.policy), self._progress(state)
        return ppo.improve(self.assembly.ppo, evaluate, parts, state.adam, batch, progress, key)

    def _train_belief(self, state: State, key: PRNGKeyArray) -> tuple[State, Metrics]:
        config, decoder, belief = self.assembly.belief, self.assembly.decoder, state.belief
        if config is None or decoder is None or belief is None:
            return state, {}
        sample_key, loss_key = jax.random.split(key)
        parts, adam, metrics = train_belief(
            config,
            decoder,
            {"encoder": state.policy.encoder, "decoder": state.policy.decoders},
            belief.adam,
            (state.policy.features, belief.task_moments),
            belief.buffer.sample(sample_key, (config.updates, config.batch_trials)),
            self._progress(state),
            loss_key,
        )
        policy = _with(state.policy, parts)
        return state._replace(policy=policy, belief=belief._replace(adam=adam)), metrics

    def _ppo_parts(self, policy: PPOPolicy) -> dict[str, Any]:
        parts: dict[str, Any] = {"policy": policy.actor_critic}
        if self.assembly.policy_trains_encoder:
            parts["memory"] = policy.encoder
        if policy.own_memory is not None:
            parts["own_memory"] = policy.own_memory
        return parts

    def _progress(self, state: State) -> Float[Array, ""]:
        return jnp.minimum(state.frames / float(self.assembly.run.frames), 1)


def _absorb(state: State, trials: Trials, ignored: tuple[str, ...] = ()) -> State:
    """Take a batch into the running scales and the buffer."""
    valid, inputs = trials.valid, _inputs_when_acting(state.policy, trials)
    policy = state.policy.measuring_inputs(inputs, valid, ignored).measuring_steps(trials)
    belief = state.belief
    if belief is not None:
        task_moments = belief.task_moments.update(trials.task, valid[:, 0])
        buffer = belief.buffer.add(trials, real_trials(trials))
        belief = BeliefState(belief.adam, buffer, task_moments)
    return state._replace(policy=policy, belief=belief, frames=state.frames + valid.sum())


# The encoder is "memory" where PPO trains it, so that its two gradients are reported apart.
_FIELDS = {
    "policy": "actor_critic",
    "memory": "encoder",
    "own_memory": "own_memory",
    "encoder": "encoder",
    "decoder": "decoders",
}


def _with(policy: PPOPolicy, parts: dict[str, Any]) -> PPOPolicy:
    return policy.replace(**{_FIELDS[name]: part for name, part in parts.items()})


def _inputs_when_acting(policy: PPOPolicy, trials: Trials) -> Inputs:
    return policy.inputs(trials.extras.memory, policy.percept(trials), trials.extras.noise)

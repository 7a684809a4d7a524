"""One iteration of an on-policy agent: PPO, then the running scales, then the belief model."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from beliefrl.data.buffer import Buffer
from beliefrl.data.trials import Trials, joined, with_length
from beliefrl.envs.spec import Spec
from beliefrl.learners import ppo
from beliefrl.learners.belief import train_belief
from beliefrl.learners.bonus import Bonus, familiarise, with_bonus
from beliefrl.learners.descent import AdamState, Metrics, adam_state
from beliefrl.methods.base import Phase
from beliefrl.methods.onpolicy import improving
from beliefrl.methods.onpolicy.config import Assembly, OnPolicyConfig
from beliefrl.methods.onpolicy.exploring import earned_bonus
from beliefrl.methods.onpolicy.layered import LayeredPolicy
from beliefrl.methods.virtual.base import VirtualTrials, as_felt, real_trials
from beliefrl.nets.inputs import FROM_ENCODER
from beliefrl.nets.layers import parameter
from beliefrl.nets.moments import Moments


class BeliefState(NamedTuple):
    adam: AdamState
    buffers: tuple[Buffer, ...]
    """One for each branch that the belief model learns from."""
    task_moments: Moments


class BranchState(NamedTuple):
    adam: AdamState
    return_moments: Moments
    value_adam: AdamState | None


class State(NamedTuple):
    policy: LayeredPolicy
    """It acts by the exploration branch."""
    branches: tuple[BranchState, ...]
    belief: BeliefState | None
    frames: Float[Array, ""]
    """Only for annealing; the loop keeps the exact count."""
    virtual: VirtualTrials | None = None
    bonus: Bonus | None = None


class OnPolicyLearner:
    def __init__(self, config: OnPolicyConfig, spec: Spec) -> None:
        self.assembly, self.spec = Assembly(**vars(config)), spec
        self.assembly.check(spec)
        self._sizes = self.assembly.branches.sizes(config.run.trials_per_iteration)

    @property
    def phases(self) -> tuple[Phase, ...]:
        belief, trims = self.assembly.belief, self.assembly.ppo.trim_padding
        # Branches and virtual trials have a place for each trial of a batch.
        widens = trims and len(self._sizes) == 1 and not self.assembly.imagines
        return (
            # No network learns from the first batch: nothing is known of the scales until then.
            Phase("measure", self.measure, 1, trims, widens),
            Phase(
                "pretrain", self.pretrain, belief.pretrain_frames if belief else 0, trims, widens
            ),
            Phase("train", self.update, math.inf, trims, widens),
        )

    def init(self, rng: np.random.Generator) -> State:
        assembly, batch = self.assembly, self.assembly.run.trials_per_iteration
        policy, belief, virtual, bonus = LayeredPolicy(rng, assembly, self.spec), None, None, None
        if assembly.belief is not None:
            kept = self._sizes if assembly.branches.replay == "both" else self._sizes[:1]
            batches = math.ceil(assembly.belief.buffer_trials / sum(kept))
            length = 1 if assembly.ppo.trim_padding else None
            buffers = tuple(Buffer.of_trials(self.spec, size * batches, length) for size in kept)
            adam = adam_state(_belief_parts(policy))
            belief = BeliefState(adam, buffers, Moments.unit(self.spec.task_size))
        branches = tuple(
            BranchState(
                adam_state(improving.ppo_parts(assembly, policy)),
                Moments.unit(1),
                policy.value and adam_state({"value_level": policy.value}),
            )
            for _ in self._sizes
        )
        if assembly.virtual is not None and assembly.imagines:
            virtual = VirtualTrials.create(assembly.virtual, policy, batch)
        if assembly.bonus.kind != "none":
            bonus = Bonus.create(rng, assembly.bonus, policy.features.sizes["state"])
        return State(policy, branches, belief, parameter(np.zeros(())), virtual, bonus)

    def lengthened(self, state: State, steps: int) -> State:
        if state.belief is None:
            return state
        buffers = tuple(buffer.lengthened(steps) for buffer in state.belief.buffers)
        return state._replace(belief=state.belief._replace(buffers=buffers))

    def annealed(self, state: State, progress: float) -> State:
        return state._replace(frames=parameter(np.array(progress * self.assembly.run.frames)))

    def imagination(self, state: State) -> VirtualTrials | None:
        return state.virtual

    def policy(self, state: State) -> LayeredPolicy:
        exploits = self.assembly.branches.evaluated == "exploitation"
        return state.policy.switched() if exploits else state.policy

    def players(self, state: State) -> list[tuple[LayeredPolicy, int]]:
        policies = (
            [state.policy, state.policy.switched()] if state.policy.resting else [state.policy]
        )
        return list(zip(policies, self._sizes, strict=True))

    def measure(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        # The encoder read this batch unscaled, so what it made of it depends on the user's units.
        return self._absorb(state, trials, state.policy, ignored=FROM_ENCODER), {}

    def pretrain(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        return self._train_belief(self._absorb(state, trials, state.policy), key, trials)

    def update(self, state: State, trials: Trials, key: PRNGKeyArray) -> tuple[State, Metrics]:
        (policy_key, belief_key), acted = jax.random.split(key), state.policy
        # PPO uses the scales that the batch was collected with, so its ratios start at exactly 1.
        state, metrics = self._train_branches(state, trials, policy_key)
        state = self._absorb(state, trials, acted)
        if (virtual := state.virtual) is not None:
            metrics["virtual/ratio"] = virtual.ratio
            metrics["virtual/share"] = 1 - real_trials(trials).mean()
            ratio = virtual.config.ratio(self._progress(state))
            acted = _with_scales(acted, state.policy)
            virtual = virtual.after(acted, trials, ratio, jax.random.fold_in(policy_key, 1))
            state = state._replace(virtual=virtual)
        state, belief_metrics = self._train_belief(state, belief_key, trials)
        return state, metrics | belief_metrics

    def targets(self, policy: LayeredPolicy, trials: Trials, returns: Moments) -> ppo.Batch:
        return improving.targets(self.assembly, policy, trials, trials, returns)

    def _train_branches(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        explored, *others = self._by_branch(trials)
        state, paid, metrics = self._add_bonus(state, explored, jax.random.fold_in(key, 2))
        policy, first, learned = self._train_branch(state, state.policy, 0, (explored, paid), key)
        if not others:
            return state._replace(policy=policy, branches=(first,)), metrics | learned
        exploited, key = others[0], jax.random.fold_in(key, 3)
        policy, second, more = self._train_branch(
            state, policy.switched(), 1, (exploited,) * 2, key
        )
        more["return"] = exploited.steps.reward.sum(axis=1).mean()
        metrics |= learned | {f"exploitation/{name}": x for name, x in more.items()}
        return state._replace(policy=policy.switched(), branches=(first, second)), metrics

    def _add_bonus(
        self, state: State, trials: Trials, key: PRNGKeyArray
    ) -> tuple[State, Trials, Metrics]:
        if (bonus := state.bonus) is None:
            return state, trials, {}
        config, progress = self.assembly.bonus, self._progress(state)
        earned = earned_bonus(config, bonus, state.policy, trials)
        bonus, reward, metrics = with_bonus(config, bonus, earned, trials, self.spec, progress)
        bonus, losses = familiarise(config, bonus, state.policy.features, trials, key)
        paid = trials._replace(steps=trials.steps._replace(reward=reward))
        return state._replace(bonus=bonus), paid, metrics | losses

    def _train_branch(
        self,
        state: State,
        policy: LayeredPolicy,
        index: int,
        trials_and_paid: tuple[Trials, ...],
        key: PRNGKeyArray,
    ) -> tuple[LayeredPolicy, BranchState, Metrics]:
        assembly, progress = self.assembly, self._progress(state)
        adam, returns, value_adam = state.branches[index]
        metrics: Metrics = {}
        # Real rewards alone set the scale, even those that a virtual trial left unused.
        returns = ppo.track_returns(assembly.ppo, returns, trials_and_paid[1])
        trials, paid = map(as_felt, trials_and_paid)
        played = (trials, improving.targets(assembly, policy, trials, paid, returns))
        if value_adam is not None:
            policy, value_adam, metrics = improving.train_value_level(
                assembly, policy, value_adam, played, progress, jax.random.fold_in(key, 4)
            )
        policy, adam, of_ppo = improving.train_policy(assembly, policy, adam, played, progress, key)
        return policy, BranchState(adam, returns, value_adam), metrics | of_ppo

    def _train_belief(
        self, state: State, key: PRNGKeyArray, fresh: Trials
    ) -> tuple[State, Metrics]:
        config, decoder, belief = self.assembly.belief, self.assembly.decoder, state.belief
        if config is None or decoder is None or belief is None:
            return state, {}
        sample_key, loss_key = jax.random.split(key)
        shape = (config.updates, config.batch_trials)
        batches = [buffer.sample(sample_key, shape) for buffer in belief.buffers]
        parts, adam, metrics = train_belief(
            config,
            decoder,
            _belief_parts(state.policy),
            belief.adam,
            (state.policy.features, belief.task_moments),
            # The start of a trial is a trial too, so replay is trimmed as the fresh batch was.
            with_length(joined(batches, axis=1), fresh.valid.shape[1]),
            self._progress(state),
            loss_key,
        )
        policy = improving.with_parts(state.policy, parts)
        return state._replace(policy=policy, belief=belief._replace(adam=adam)), metrics

    def _absorb(
        self, state: State, trials: Trials, acted: LayeredPolicy, ignored: tuple[str, ...] = ()
    ) -> State:
        """Take a batch into the running scales and the buffers."""
        valid, inputs = trials.valid, improving.inputs_when_acting(acted, trials)
        measured = acted.measuring_inputs(inputs, valid, ignored).measuring_steps(trials)
        if (belief := state.belief) is not None:
            buffers = tuple(
                buffer.add(own, real_trials(own))
                for buffer, own in zip(belief.buffers, self._by_branch(trials), strict=False)
            )
            task_moments = belief.task_moments.update(trials.task, valid[:, 0])
            belief = BeliefState(belief.adam, buffers, task_moments)
        policy = _with_scales(state.policy, measured)
        return state._replace(policy=policy, belief=belief, frames=state.frames + valid.sum())

    def _by_branch(self, trials: Trials) -> list[Trials]:
        if len(self._sizes) == 1:
            return [trials]
        shares = (slice(self._sizes[0]), slice(self._sizes[0], None))
        return [jax.tree.map(lambda leaf, rows=rows: leaf[rows], trials) for rows in shares]

    def _progress(self, state: State) -> Float[Array, ""]:
        return jnp.minimum(state.frames / float(self.assembly.run.frames), 1)


def _belief_parts(policy: LayeredPolicy) -> dict[str, Any]:
    parts = {"encoder": policy.encoder, "decoder": policy.decoders, "world": policy.world}
    return {
        name: part for name, part in parts.items() if jax.tree.leaves(part) or name == "decoder"
    }


def _with_scales(policy: LayeredPolicy, measured: LayeredPolicy) -> LayeredPolicy:
    scales = {"features": measured.features, "input_moments": measured.input_moments}
    return policy.replace(**{name: x for name, x in scales.items() if jax.tree.leaves(x)})

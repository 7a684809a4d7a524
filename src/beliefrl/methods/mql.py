"""Meta-Q-Learning (Fakoor et al., 2020): TD3 with a recurrent context, and adaptation.

Meta-training is plain TD3 (`rl/td3.py`) on all tasks at once, whose networks also read a summary
of the latest steps. `Adapter` is the paper's second algorithm, for one new task.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.agents.defaults import (
    difficulty,
    layers_for,
    td_discount,
    trials_for,
    until_a_plateau,
)
from beliefrl.agents.window_policy import WindowPolicy
from beliefrl.agents.windowed import WindowedLearner, WindowedState
from beliefrl.agents.windowed_config import (
    ActingConfig,
    AdaptConfig,
    RowReplayConfig,
    WindowedConfig,
)
from beliefrl.compiling import compile_program
from beliefrl.core.method import Method, RunConfig
from beliefrl.core.randomness import KeyData, draw_key, with_key_data
from beliefrl.core.trials import Trials, joined
from beliefrl.envs.spec import Spec
from beliefrl.errors import TrainingError, UsageError
from beliefrl.methods.presets import read_presets
from beliefrl.nets.layers import parameter
from beliefrl.nets.values import LayersConfig
from beliefrl.nets.windows import Window
from beliefrl.rl.algorithm import Stage
from beliefrl.rl.replay import Places, Replay
from beliefrl.rl.td3 import TD3, Proximal, StepConfig, TD3Config, TD3State, fresh_moments

Weights = Float[Array, " batch"]
_VALIDATED = {"adapt.noise": 0.2, "adapt.validation_trials": 3}
"""Without noise, a trial says nothing of other actions. Unchecked, adaptation harms good agents."""
_NEGLIGIBLE, _TINY, _FALLBACK_PULL = 0.1, 1e-7, 0.1


def odds_of_new(logit_of_old: Weights, clip: float) -> Weights:
    """beta = exp(-max(f, -c)), or 0 where that is below 0.1."""
    odds = jnp.exp(-jnp.maximum(logit_of_old, -clip))
    return jnp.where(odds < _NEGLIGIBLE, 0, odds)


def onto_chances(odds: Weights, logit_of_old: Weights) -> Weights:
    """The odds, mapped linearly from their range in the batch onto that of P(new)."""
    chance = jax.nn.sigmoid(-logit_of_old)
    return chance.min() + (odds - odds.min()) * jnp.ptp(chance) / (jnp.ptp(odds) + _TINY)


def effective_share(weights: Weights) -> Float[Array, ""]:
    """The effective sample size (sum beta)^2 / sum beta^2, as a share of the batch."""
    return weights.sum() ** 2 / (len(weights) * (weights**2).sum() + _TINY)


def proximal_weight(share: Float[Array, ""]) -> Float[Array, ""]:
    """lambda = 1 - ESS: the less of the old data fits, the nearer the weights must stay."""
    return jnp.where(1 - share > _TINY, 1 - share, _FALLBACK_PULL)


Table = Float[np.ndarray, "row feature"]


class Classifier(NamedTuple):
    """f = w . x + b, the log odds that a transition is old."""

    weights: Float[np.ndarray, " feature"]
    bias: Float[np.ndarray, ""]


def fit_classifier(old: Table, new: Table, inverse_penalty: float) -> Classifier:
    from sklearn.linear_model import LogisticRegression

    is_old = np.arange(len(old) + len(new)) < len(old)
    # Weighting the data is the same as setting C, whose name differs between versions.
    model, weights = LogisticRegression(max_iter=10_000), np.full(len(is_old), inverse_penalty)
    model.fit(np.concatenate([old, new]).astype(float), is_old, weights)
    return Classifier(model.coef_[0].astype(np.float32), np.array(model.intercept_[0], np.float32))


class FineTuned(NamedTuple):
    policy: WindowPolicy
    effective_share: float
    """The effective sample size of the reweighted replay, as a share of it."""
    accepted: bool = True
    """False where validation kept the original."""


Play = Callable[[WindowPolicy, KeyData, bool], Trials]
"""One trial of one task, from (policy, key, whether actions are deterministic)."""


class Adapter:
    """Adapts a trained agent's weights. No call changes the trained agent or its replay."""

    def __init__(
        self, learner: WindowedLearner, config: AdaptConfig, state: WindowedState, replay: Replay
    ) -> None:
        self._learner, self.config, self._state, self._replay = learner, config, state, replay
        td = replace(learner.algorithm.td, learning_rate=config.learning_rate)
        self._step = compile_program(with_key_data(replace(learner.algorithm, td=td).step, 2))
        self._features = compile_program(self._features_of)
        self._weigh = compile_program(self._weights_of)

    def __call__(self, trials: Trials, rng: np.random.Generator) -> FineTuned:
        config, old, start = self.config, self._replay, self._state.networks
        now, size = Stage(0.0, config.noise), self._learner.config.td.batch_steps
        draw = partial(self._learner.draw, self._state)
        new = Replay(old.layout, 2 * int(np.sum(trials.valid)))
        new.add(trials)
        # 1. Fit a classifier that tells the new task's transitions from the replay's.
        own = new.decisions()
        others = old.draw(rng, len(own), max(2, config.recent_rows))
        tables = self._table(old, others), self._table(new, own)
        classifier = fit_classifier(*tables, config.inverse_penalty)
        *_, share = self._weigh(start, draw(old, rng, config.old_batch_steps).inputs, classifier)
        # 2. Learn from the new transitions.
        actor_adam, critic_adam = fresh_moments(start.encoder, start.actor, start.critic)
        networks = start.replace(actor_adam=actor_adam, critic_adam=critic_adam)
        for _ in range(config.new_updates):
            networks, _ = self._step(networks, draw(new, rng, size), draw_key(rng), now)
        # 3. Learn from the replay, weighted by its odds of being new, and stay near the start.
        for _ in range(config.old_updates):
            batch = draw(old, rng, config.old_batch_steps)
            weights, pull, _ = self._weigh(networks, batch.inputs, classifier)
            now = now._replace(proximal=Proximal(weights, pull, start))
            networks, _ = self._step(networks, batch, draw_key(rng), now)
        policy = self._policy(networks, self._state.exploration)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy)):
            raise TrainingError("The adapted weights are not finite. Lower adapt.learning_rate.")
        return FineTuned(policy, float(share))

    def by_playing(self, play: Play, rng: np.random.Generator) -> FineTuned:
        """Adapts to the task that `play` plays, unless the original does better there."""
        config, explorer = self.config, self._policy(self._state.networks, self.config.noise)
        played = [play(explorer, draw_key(rng), False) for _ in range(config.trials)]
        adapted = self(joined(played), rng)
        keys = [draw_key(rng) for _ in range(config.validation_trials)]
        before, after = (
            sum(float(play(policy, key, True).steps.reward.sum()) for key in keys)
            for policy in (self.original, adapted.policy)
        )
        kept = adapted._replace(policy=self.original, accepted=False)
        return adapted if after > before or not keys else kept

    @property
    def original(self) -> WindowPolicy:
        return self._learner.policy(self._state)

    def _policy(self, networks: TD3State, exploration: Any) -> WindowPolicy:
        noise, random = map(parameter, np.array([exploration, 0]))
        changed = self._state.replace(networks=networks, exploration=noise, random=random)
        return self._learner.policy(changed)

    def _table(self, replay: Replay, places: Places) -> Table:
        """In batches of one size, so that a new length compiles nothing."""
        size = self._learner.config.td.batch_steps
        batches = np.resize(places, (-(-len(places) // size), size))
        found = [self._features(self._state.networks, replay.window(x)) for x in batches]
        return np.concatenate(found)[: len(places)]

    def _features_of(self, networks: TD3State, window: Window) -> Float[Array, "batch feature"]:
        summary = networks.actor.context.summary(networks.encoder(window))
        reads_all = self.config.features == "all" or "context" not in summary
        read = summary.values() if reads_all else [summary["context"]]
        return jnp.concatenate(list(read), axis=-1)

    def _weights_of(self, networks: TD3State, window: Window, classifier: Classifier) -> Any:
        """(each row's weight, the proximal term's, the effective share)"""
        config = self.config
        logit = self._features_of(networks, window) @ classifier.weights + classifier.bias
        weights = odds_of_new(logit, config.clip)
        if config.normalise:
            weights = onto_chances(weights, logit)
        share = effective_share(weights)
        fixed = config.proximal
        return (
            weights,
            proximal_weight(share) if fixed is None else jnp.float32(fixed),
            share,
        )


def require_adaptable(learner: Any) -> WindowedLearner:
    if not isinstance(learner, WindowedLearner):
        raise UsageError("Only mql and drqv2 adapt their weights. Evaluate this run as it is.")
    if not learner.config.context.steps and not learner.layout.images:
        raise UsageError(
            "Adaptation tells tasks apart by their context or their images, and this run has "
            "neither. Train it with context.steps above 0."
        )
    return learner


@dataclass(frozen=True, kw_only=True)
class MQLConfig(WindowedConfig):
    td3: TD3Config = field(default_factory=TD3Config)


def _defaults(spec: Spec) -> MQLConfig:
    frames = int(round(100_000 * difficulty(spec), -4))
    return MQLConfig(
        run=RunConfig(
            frames=frames, trials_per_iteration=trials_for(spec, 2400), evaluation_trials=24
        ),
        policy=LayersConfig(layers=layers_for(spec)),
        acting=ActingConfig(
            noise=0.5, final_noise=0.2, noise_frames=frames // 2, random_frames=frames // 50
        ),
        replay=RowReplayConfig(warmup_frames=frames // 50),
        td=StepConfig(discount=min(0.97, td_discount(spec)), steps=1, target_rate=0.02),
    )


MQL = Method(
    summary="TD3 with a context, which can adapt its weights [needs continuous actions]",
    defaults=_defaults,
    build=lambda config, spec: WindowedLearner(config, spec, TD3, config.td3),
    untuned=lambda spec: {**until_a_plateau(spec), **_VALIDATED},
    presets=read_presets("mql"),
)

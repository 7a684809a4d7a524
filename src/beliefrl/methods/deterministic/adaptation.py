"""Meta-Q-Learning's adaptation to one new task (Fakoor et al., 2020)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from beliefrl.compiling import compile_program
from beliefrl.data.acting import draw_key
from beliefrl.data.replay import Places, Replay, Steps
from beliefrl.data.trials import Trials
from beliefrl.errors import TrainingError, UsageError
from beliefrl.learners.td3 import Emphasis, Networks, Pace, fresh_optimisers
from beliefrl.losses import propensity
from beliefrl.methods.deterministic.config import AdaptConfig
from beliefrl.methods.deterministic.learner import DeterministicLearner, State
from beliefrl.methods.deterministic.policy import WindowPolicy
from beliefrl.nets.layers import parameter
from beliefrl.nets.windows import Window

Features = Float[np.ndarray, "row feature"]


class Classifier(NamedTuple):
    """f = w . x + b, the log odds that a transition is old."""

    weights: Float[np.ndarray, " feature"]
    bias: Float[np.ndarray, ""]


class Adapted(NamedTuple):
    policy: WindowPolicy
    effective_share: float
    """The effective sample size of the reweighted replay, as a share of it."""


def fit_classifier(old: Features, new: Features, inverse_penalty: float) -> Classifier:
    from sklearn.linear_model import LogisticRegression

    is_old = np.arange(len(old) + len(new)) < len(old)
    # Weighting the data is the same as setting C, whose name differs between versions.
    model, weights = LogisticRegression(max_iter=10_000), np.full(len(is_old), inverse_penalty)
    model.fit(np.concatenate([old, new]).astype(float), is_old, weights)
    return Classifier(model.coef_[0].astype(np.float32), np.array(model.intercept_[0], np.float32))


def require_adaptable(learner: Any) -> DeterministicLearner:
    if not isinstance(learner, DeterministicLearner):
        raise UsageError("Only mql and drqv2 adapt their weights. Evaluate this run as it is.")
    if not learner.config.context.steps:
        raise UsageError(
            "Adaptation tells tasks apart by their context, and this run has none. "
            "Train it with context.steps above 0."
        )
    return learner


class Adapter:
    """Each call starts from the same state, and changes neither that nor the replay."""

    def __init__(
        self, learner: DeterministicLearner, config: AdaptConfig, state: State, replay: Replay
    ) -> None:
        self._learner, self.config, self._state, self._replay = learner, config, state, replay
        self._features = compile_program(self._features_of)
        self._weigh = compile_program(self._weights_of)
        self._step = compile_program(self._update)

    @property
    def original(self) -> WindowPolicy:
        return self._learner.policy(self._state)

    @property
    def explorer(self) -> WindowPolicy:
        """What plays the trial to learn from."""
        return self._policy(self._state.networks, self.config.noise)

    def __call__(self, trials: Trials, rng: np.random.Generator) -> Adapted:
        config, old, start = self.config, self._replay, self._state.networks
        new = Replay(old.layout, 2 * int(np.sum(trials.valid)))
        new.add(trials)
        own = new.decisions()
        others = old.draw(rng, len(own), max(2, config.recent_rows))
        classifier = fit_classifier(
            self._table(old, others), self._table(new, own), config.inverse_penalty
        )
        adams = fresh_optimisers(start.senses, start.actor, start.critic)
        nets = start._replace(actor_adam=adams[0], critic_adam=adams[1])
        batch = self._steps(old, rng, config.old_batch_steps)
        *_, share = self._weigh(nets, batch.now, classifier)
        size = self._learner.config.td.batch_steps
        even = (np.ones(size, np.float32), np.float32(0))
        for _ in range(config.new_updates):
            nets = self._step(nets, start, self._steps(new, rng, size), draw_key(rng), *even)
        for _ in range(config.old_updates):
            batch = self._steps(old, rng, config.old_batch_steps)
            weights, pull, _ = self._weigh(nets, batch.now, classifier)
            nets = self._step(nets, start, batch, draw_key(rng), weights, pull)
        policy = self._policy(nets, self._state.exploration)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy)):
            raise TrainingError("The adapted weights are not finite. Lower adapt.learning_rate.")
        return Adapted(policy, float(share))

    def _policy(self, nets: Networks, exploration: Any) -> WindowPolicy:
        noise, random = map(parameter, np.array([exploration, 0]))
        return self._learner.policy(State(nets, self._state.frames, noise, random))

    def _steps(self, replay: Replay, rng: np.random.Generator, count: int) -> Steps:
        td = self._learner.config.td
        return replay.steps(replay.draw(rng, count), td.steps, td.discount)

    def _table(self, replay: Replay, places: Places) -> Features:
        """In batches of one size, so that a new length compiles nothing."""
        size = self._learner.config.td.batch_steps
        batches = np.resize(places, (-(-len(places) // size), size))
        found = [self._features(self._state.networks, replay.window(x)) for x in batches]
        return np.concatenate(found)[: len(places)]

    def _features_of(self, nets: Networks, window: Window) -> Float[Array, "batch feature"]:
        summary = nets.actor.reader.summary(nets.senses(window))
        read = summary.values() if self.config.features == "all" else [summary["context"]]
        return jnp.concatenate(list(read), axis=-1)

    def _weights_of(self, nets: Networks, window: Window, classifier: Classifier) -> Any:
        """(each row's weight, the proximal term's, the effective share)"""
        config = self.config
        logit = self._features_of(nets, window) @ classifier.weights + classifier.bias
        weights = propensity.odds_of_new(logit, config.clip)
        if config.normalise:
            weights = propensity.onto_chances(weights, logit)
        share = propensity.effective_share(weights)
        fixed = config.proximal
        return (
            weights,
            propensity.proximal_weight(share) if fixed is None else jnp.float32(fixed),
            share,
        )

    def _update(
        self, nets: Networks, start: Networks, batch: Steps, key_data: Any, weights: Any, pull: Any
    ) -> Networks:
        pace = Pace(self.config.learning_rate, self.config.noise)
        emphasis = Emphasis(weights, pull, start.actor, start.critic)
        key = jax.random.wrap_key_data(key_data)
        return self._learner.updater(nets, batch, key, pace, emphasis)[0]

"""What an SDVT agent's composition says on the relay."""

from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import numpy as np

from beliefrl.core.randomness import Stream
from beliefrl.envs.compiled.relay import BEACONS
from beliefrl.evaluation.protocols import Protocol
from beliefrl.evaluation.scoring import Schedule, score
from beliefrl.reporting.beliefs import queries
from beliefrl.reporting.imagined import imagined_rewards
from beliefrl.reporting.replay import memories
from beliefrl.store.agents import load_policy
from beliefrl.store.folder import Folder
from beliefrl.training.reopening import reopen

# With deterministic actions a task has one history, and a probe would be tested on its own data.
SAMPLED = Protocol("sdvt", "sampled actions")
# Keeps the probe from magnifying shares too small to matter.
RIDGE = 1e-4


def probe(compositions: np.ndarray, legs: np.ndarray) -> float:
    """How often least squares, fitted on half the trials, names both beacons in the others."""
    features, half = np.column_stack([compositions, np.ones(len(legs))]), len(legs) // 2
    fit, targets = features[:half], np.eye(len(BEACONS))[legs[:half]].reshape(half, -1)
    weights = np.linalg.solve(
        fit.T @ fit / half + RIDGE * np.eye(fit.shape[1]), fit.T @ targets / half
    )
    named = (features[half:] @ weights).reshape(-1, 2, len(BEACONS)).argmax(axis=-1)
    return float((named == legs[half:]).all(axis=1).mean())


def spread(policy: Any, histories: jax.Array, usage: np.ndarray, asked: Any) -> float:
    """The standard deviation of decoded rewards where the composition alone changes."""
    imagined = np.random.default_rng(0).dirichlet(np.maximum(usage, 1e-6), 256).astype(np.float32)

    def paid(hidden: jax.Array) -> jax.Array:
        same_history = hidden[None].repeat(len(imagined), axis=0)
        model = policy.belief_model
        latents = model.posterior.given(same_history, imagined)[0]
        return model.terms["reward"].expected(model, policy.normaliser, latents, asked).clip(0, 10)

    return float(np.std(jax.jit(jax.vmap(paid))(histories), axis=1).mean())


def measure(run: Path) -> dict[str, float]:
    folder = Folder(run)
    with closing(reopen(folder, folder.read_record(), None, None)) as setup:
        policy = load_policy(folder.choose_agent(None), setup.learner)[0]
        schedule = Schedule("train", 2048, 128, Stream.EVALUATE, 0, SAMPLED)
        scored = score(setup.collector, policy, schedule, {})
    legs = np.stack(setup.env.tasks("train"))[scored.table["task"]]
    compositions = scored.table["composition"]
    # Standing on each beacon in the middle of each leg.
    places = np.array([[*at, leg, 0.25 + leg / 2] for leg in (0, 1) for at in BEACONS])
    asked = queries(places, np.zeros((len(places), 2)), places)
    examples = jax.device_put(scored.class_examples)
    paid = imagined_rewards(policy, examples, asked)
    hidden = jax.jit(memories)(policy, examples).hidden
    pairs = paid.reshape(-1, 2, len(BEACONS)).argmax(axis=-1)
    trained = set(map(tuple, legs))
    return {
        "probe": probe(compositions, legs),
        "largest_share": float(compositions.max(axis=1).mean()),
        "spread at start": spread(policy, hidden[:1, 0], compositions.mean(axis=0), asked),
        "spread at end": spread(policy, hidden[:, -1], compositions.mean(axis=0), asked),
        "new_pairs": float(np.mean([tuple(pair) not in trained for pair in pairs])),
    }

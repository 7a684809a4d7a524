"""Independent trials of a distilled controller, and those among them that are worth showing."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from beliefrl.compiling import compile_program
from beliefrl.core.collector import Collector, Request
from beliefrl.core.trials import Transition, Trials, loosely_padded
from beliefrl.distillation.controller import Controller
from beliefrl.distillation.learner import codes_of
from beliefrl.envs.spec import Split
from beliefrl.evaluation.scoring import independent_request
from beliefrl.store.certificates import Example, Graph
from beliefrl.verify.latent import LatentModel, Walks, packed
from beliefrl.verify.properties import Property

_STEPS_AT_ONCE, _MOST_AT_ONCE = 256_000, 256


class Played(NamedTuple):
    walks: Walks
    trials: Trials
    request: Request


class Sampler:
    """Plays independent trials of a controller, and encodes their states as codes."""

    def __init__(
        self, collector: Collector, controller: Controller, split: Split, most: int
    ) -> None:
        """`most` is the most trials that will be asked for."""
        self._collector, self._controller, self._split = collector, controller, split
        fitting = max(1, _STEPS_AT_ONCE // collector.spec.trial_steps)
        self._batch = min(most, fitting, _MOST_AT_ONCE)
        self._encode = compile_program(encoded)

    def play(self, rng: np.random.Generator, count: int) -> Iterator[Played]:
        controller, spec = self._controller, self._collector.spec
        for done in range(0, count, self._batch):
            request = independent_request(rng, spec, self._split, self._batch)
            trials = loosely_padded(self._collector.collect(controller, request), spec.trial_steps)
            bits, rewards = (
                x[: count - done] for x in jax.device_get(self._encode(controller, trials))
            )
            walks = Walks.of(packed(bits), rewards, controller.blueprint.label_bits)
            yield Played(walks, jax.device_get(trials), request)


class Shown(NamedTuple):
    example: Example
    steps: Transition
    request: Request
    row: int


class Gallery:
    """The first trial with each outcome of each property, and the one with the lowest return."""

    def __init__(self, properties: Sequence[Property]) -> None:
        self._properties = properties
        self._first: dict[tuple[int, bool], Shown] = {}
        self._worst: Shown | None = None

    def add(self, played: Played, outcomes: Bool[np.ndarray, "property trial"]) -> None:
        for index, satisfied in enumerate(outcomes):
            for outcome in set(satisfied.tolist()):
                if (index, outcome) not in self._first:
                    self._first[index, outcome] = _shown(
                        played, int((satisfied == outcome).argmax())
                    )
        returns = played.walks.rewards.sum(axis=1)
        if self._worst is None or returns.min() < self._worst.example.rewards.sum():
            self._worst = _shown(played, int(returns.argmin()))

    def chosen(self, rates: Sequence[float]) -> dict[str, Shown]:
        """Trials by caption. Each goes against its threshold, or else has the rarer outcome."""
        assert self._worst is not None
        found = {}
        for index, (asked, rate) in enumerate(zip(self._properties, rates, strict=True)):
            outcome = asked.threshold[0].startswith("<") if asked.threshold else rate <= 0.5
            if (index, outcome) in self._first:
                caption = f"{'satisfies' if outcome else 'violates'} the path of {asked.text}"
                found[caption] = self._first[index, outcome]
        return found | {"has the lowest return": self._worst}


def graph_of(model: LatentModel, batches: Sequence[Walks]) -> Graph:
    """Each code's row is the mean of its states' rows, by how often `batches` visit them."""
    visits, steps = np.zeros((2, model.chain.states))
    for walks in batches:
        states, places = model.states_of(walks), np.arange(walks.codes.shape[1])
        counted = (states >= 0) & (places <= walks.lengths[:, None])
        np.add.at(visits, states[counted], 1)
        np.add.at(steps, states[counted], counted.nonzero()[1])
    seen = np.flatnonzero(visits)
    codes, code_of = np.unique(model.codes[seen], return_inverse=True)
    merge = sparse.csr_array((np.ones(len(seen)), (seen, code_of)), (len(visits), len(codes)))
    flows = (merge.T @ sparse.diags_array(visits) @ model.chain.transitions @ merge).tocoo()
    totals = visits @ merge
    chances = flows.data / totals[flows.coords[0]]
    return Graph(codes, totals, steps @ merge / totals, np.stack(flows.coords), chances)


def encoded(controller: Controller, trials: Trials) -> Any:
    """The bits and the reward at each place of each path."""
    paths = controller.paths(trials)
    return codes_of(controller, paths), paths.reward


def _shown(played: Played, row: int) -> Shown:
    count, length = played.trials.valid[row].sum(), played.walks.lengths[row]
    steps = jax.tree.map(lambda leaf: leaf[row, :count].copy(), played.trials.steps)
    ends = np.flatnonzero(steps.episode_end)
    observations = np.insert(steps.observation, ends + 1, steps.next_observation[ends], axis=0)
    codes, rewards = (x[row, :length].copy() for x in played.walks[:2])
    starts = np.isin(np.arange(length), [0, *ends + np.arange(len(ends)) + 2])
    return Shown(Example(observations, codes, rewards, starts), steps, played.request, row)

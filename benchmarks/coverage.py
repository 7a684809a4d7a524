"""Certificates of a slowly mixing chain, whose true values are known exactly."""

import math

import numpy as np

from beliefrl.verify import solving
from beliefrl.verify.audit import Audit, Terms
from beliefrl.verify.latent import LatentModel, Walks, counted_model
from beliefrl.verify.properties import parse_property
from beliefrl.verify.ranges import Ranges

NAMES = ("unsafe", "end", "reset")
END, RESET, STEPS = 2, 4, 60
# States 0 and 1 share a code, but leave it at different rates. State 2 is unsafe.
CODES = np.array([0, 0, 1, 8])
REWARDS = np.array([1.0, -0.5, -1.0, 0.0])
STARTS = np.array([0.5, 0.3, 0.0, 0.2])
FORMULAS = ('P=? [F "unsafe"]', 'P=? [F<=10 "unsafe"]')


def moves(hazard: float) -> np.ndarray:
    return np.array(
        [
            [0.99, 0.01, 0, 0],
            [0.01, 0.99 - hazard, hazard, 0],
            [0, 0, 0.5, 0.5],
            [0, 0, 0.5, 0.5],
        ]
    )


def play(rng: np.random.Generator, matrix: np.ndarray, count: int) -> Walks:
    states = np.zeros((count, STEPS + 1), int)
    states[:, 0] = rng.choice(4, count, p=STARTS)
    for time in range(STEPS):
        above = rng.random((count, 1)) > matrix.cumsum(axis=1)[states[:, time], :-1]
        states[:, time + 1] = above.sum(axis=1)
    codes = np.column_stack([CODES[states], np.full(count, RESET)])
    codes[:, STEPS] += END
    return Walks.of(codes, np.pad(REWARDS[states[:, :-1]], ((0, 0), (0, 2))), len(NAMES))


def truths(matrix: np.ndarray, model: LatentModel) -> dict[str, float]:
    """By multiplying out the real chain; the losses are those of a model of the codes alone."""
    laws = [STARTS @ np.linalg.matrix_power(matrix, time) for time in range(STEPS + 1)]
    safe = matrix * (np.arange(4) != 2)
    rows = dict(zip(model.codes.tolist(), range(len(model.codes)), strict=True))
    table = model.chain.transitions.toarray()

    def chance(code: int, following: int) -> float:
        return table[rows[code], rows[following]] if {code, following} <= rows.keys() else 0

    def predicted(end: int) -> np.ndarray:
        return (matrix * [[chance(a, b + end) for b in CODES] for a in CODES]).sum(axis=1)

    hits = sum(laws[:-2]) @ predicted(0) + laws[-2] @ predicted(END)
    hits += laws[-1] @ [chance(code + END, code % 2 + RESET) for code in CODES]
    hits += STARTS @ [model.chain.initial[rows[code]] if code in rows else 0 for code in CODES]
    paid = np.array([model.chain.rewards[rows[code]] if code in rows else 0 for code in CODES])
    return {
        FORMULAS[0]: 1 - (STARTS @ np.linalg.matrix_power(safe, STEPS)).sum(),
        FORMULAS[1]: 1 - (STARTS @ np.linalg.matrix_power(safe, 10)).sum(),
        "Return": sum(laws[:-1]) @ REWARDS,
        "transition": 1 - hits / (STEPS + 2),
        "reward": sum(laws[:-1]) @ np.abs(REWARDS - paid) / 2 / (STEPS + 2),
    }


def true_gaps(matrix: np.ndarray, model: LatentModel, discount: float) -> dict[str, float]:
    """E |V - latent V| from the start and over a cycle, with V by backward induction."""
    latent = dict(zip(model.codes.tolist(), solving.returns(model.chain, discount), strict=True))
    # An episode's last state pays nothing, in the model as in truth.
    real, gaps = np.zeros(4), []
    for time in reversed(range(STEPS)):
        real = REWARDS + discount * matrix @ real
        law = STARTS @ np.linalg.matrix_power(matrix, time)
        gaps.append(law @ np.abs(real - [latent.get(code, 0) for code in CODES]))
    start, overall = gaps[-1], sum(gaps) / (STEPS + 2)
    found = {"Return gap from the start": start, "Return gap": overall}
    return found | {f"{name}, by values": gap for name, gap in found.items()}


def misses(repeats: int, risk: float, hazard: float, episodes: int = 200) -> dict[str, int]:
    """How often any limit of a certificate is wrong; how often a bound on a return gap is; and how
    often Hoeffding's limit for the transition loss is, if it counts steps as independent."""
    rng, matrix = np.random.default_rng(0), moves(hazard)
    terms = Terms(
        properties=[parse_property(text, NAMES) for text in FORMULAS],
        label_names=NAMES,
        confidence=1 - risk,
        precision=0.1,
        discount=0.99,
        ranges=Ranges.declared((-1, 1), None),
        episodes_per_trial=1,
        trial_steps=STEPS,
    )
    model = counted_model([play(rng, matrix, 500)], NAMES, remembered=False)
    latent = [solving.probability(model.chain, asked) for asked in terms.properties]
    true, wrong = truths(matrix, model), {"certificate": 0, "gaps": 0, "steps": 0}
    gaps = true_gaps(matrix, model, terms.discount)
    for _ in range(repeats):
        audit = Audit(model, terms)
        audit.add(play(rng, matrix, episodes))
        found = audit.findings(latent)
        claims = (*found["properties"], found["trial_return"])
        sound = [x.low <= true[x.formula] <= x.high for x in claims]
        sound += [true[name] <= found[f"{name}_loss"].high for name in ("reward", "transition")]
        bounded = all(gaps[x.name] <= x.value for x in found["bounds"] if x.name in gaps)
        wrong["certificate"] += not (all(sound) and bounded)
        wrong["gaps"] += not bounded
        margin = math.sqrt(math.log(2 / risk) / (2 * episodes * (STEPS + 2)))
        wrong["steps"] += bool(abs(found["transition_loss"].estimate - true["transition"]) > margin)
    return wrong

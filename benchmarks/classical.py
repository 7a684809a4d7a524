"""Classical algorithms on our own bandits and random MDPs, to set beside the learned agents."""

import numpy as np
from jaxtyping import Float

TRIALS = 4000
Returns = Float[np.ndarray, " trial"]


def gittins_indices(pulls: int, discount: float) -> Float[np.ndarray, "wins losses"]:
    """Of a Beta(1 + wins, 1 + losses) arm: the least sure reward that is as good as trying it.

    By backward induction from far past the last pull, for a grid of sure rewards at once.
    """
    sure, depth = np.linspace(0, 1, 1001)[:, None], pulls + round(4 / (1 - discount))
    retire, indices = sure / (1 - discount), np.zeros((pulls + 1, pulls + 1))
    value = np.maximum(retire, (np.arange(depth + 2) + 1) / (depth + 3) / (1 - discount))
    for tried in range(depth, -1, -1):
        wins = np.arange(tried + 1)
        chance = (wins + 1) / (tried + 2)
        go_on = chance * (1 + discount * value[:, 1:]) + (1 - chance) * discount * value[:, :-1]
        value = np.maximum(retire, go_on)
        if tried <= pulls:
            indices[wins, tried - wins] = sure[(go_on <= retire).argmax(axis=0), 0]
    return indices


def bandit(arms: int, pulls: int, rule: str, trials: int = TRIALS) -> Returns:
    rng, rows = np.random.default_rng(0), np.arange(trials)
    chances, (wins, losses) = rng.random((trials, arms)), np.zeros((2, trials, arms), int)
    indices = gittins_indices(pulls, 1 - 2 / pulls) if rule == "Gittins" else None
    earned = np.zeros(trials)
    for _ in range(pulls):
        scores = rng.beta(1 + wins, 1 + losses) if indices is None else indices[wins, losses]
        arm = scores.argmax(axis=1)
        won = rng.random(trials) < chances[rows, arm]
        wins[rows, arm] += won
        losses[rows, arm] += ~won
        earned += chances[rows, arm]
    return earned


def random_mdp(episodes: int, rule: str, trials: int = TRIALS) -> Returns:
    """Plans before each episode, under the true prior: in a sample of the posterior (Osband et al.,
    2013), or in its mean with each reward raised by one standard deviation."""
    rng, rows, shape, steps = np.random.default_rng(0), np.arange(trials), (trials, 10, 5), 10
    moves, means = rng.dirichlet(np.ones(10), shape).cumsum(axis=-1), rng.normal(1, 1, shape)
    # The priors count as one visit that paid 1, and one move to each state.
    visits, sums, counts, earned = np.ones(shape), np.ones(shape), np.ones((*shape, 10)), 0.0
    for _ in range(episodes):
        samples = rule == "posterior sampling"
        rewards = sums / visits + (rng.standard_normal(shape) if samples else 1) / np.sqrt(visits)
        weights = rng.standard_gamma(counts) if samples else counts
        model, values, plans = weights / weights.sum(-1, keepdims=True), np.zeros(shape[:2]), []
        for _ in range(steps):
            worth = rewards + (model @ values[:, None, :, None])[..., 0]
            values, plans = worth.max(axis=-1), [worth.argmax(axis=-1), *plans]
        state = np.zeros(trials, int)
        for plan in plans:
            pair = rows, state, plan[rows, state]
            state = (moves[pair][:, :-1] < rng.random((trials, 1))).sum(axis=1)
            visits[pair] += 1
            sums[pair] += rng.normal(means[pair])
            counts[(*pair, state)] += 1
            earned += means[pair]
    return np.asarray(earned)

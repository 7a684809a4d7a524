"""Exact values of the gridworld, as the mean number of steps on the goal in each episode."""

from functools import cache

import numpy as np

Cell = tuple[int, int]
MOVES = ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
_SEARCH_BUDGET, _THOMPSON_CELLS = 50_000, 1_000_000


def goals(size: int) -> list[Cell]:
    """Every cell outside the 2 x 2 block around the start."""
    return [(x, y) for x in range(size) for y in range(size) if x > 1 or y > 1]


def oracle_hits(size: int, episodes: int, steps: int) -> list[float]:
    return [float(np.mean([_direct_hits(goal, steps) for goal in goals(size)]))] * episodes


def random_hits(size: int, episodes: int, steps: int) -> list[float]:
    x, y = np.indices((size, size))
    occupancy, visits = 1.0 * ((x == 0) & (y == 0)), np.zeros((size, size))
    for _ in range(steps):
        share, occupancy = occupancy / len(MOVES), np.zeros((size, size))
        for dx, dy in MOVES:
            np.add.at(occupancy, ((x + dx).clip(0, size - 1), (y + dy).clip(0, size - 1)), share)
        visits += occupancy
    return [float(visits[*np.transpose(goals(size))].mean())] * episodes


@cache
def thompson_hits(size: int, episodes: int, steps: int) -> list[float]:
    """Each episode, draw a goal from those still possible and take a shortest way to it.

    The way turns once, along either axis first. On finding the goal it stays, and later goes
    straight there. Unlike the others, this is a mean over random trials.
    """
    rng, cells = np.random.default_rng(0), np.array(goals(size))
    trials = np.arange(len(cells) * (_THOMPSON_CELLS // len(cells) ** 2 + 1))
    goal = trials % len(cells)
    worth = np.maximum(0, steps + 1 - cells.sum(axis=1))
    (x, y), (to_x, to_y) = cells.T, cells.T[:, :, None]
    ways = np.stack(
        [
            ((y == 0) & (x <= to_x)) | ((x == to_x) & (y <= to_y)),
            ((x == 0) & (y <= to_y)) | ((y == to_y) & (x <= to_x)),
        ]
    ) & (worth > 0)
    possible, found, hits = np.ones((len(trials), len(cells)), bool), trials < 0, []
    for _ in range(episodes):
        guess = (rng.random(possible.shape, np.float32) + possible).argmax(axis=1)
        passed = ways[rng.integers(2, size=len(trials)), guess]
        found |= passed[trials, goal]
        possible &= ~passed
        hits.append(float((found * worth[goal]).mean()))
    return hits


@cache
def bayes_optimal_hits(size: int, episodes: int, steps: int) -> list[float] | None:
    """Branch and bound over search routes; None where the grid is too large for it.

    Until it finds the goal a policy follows one fixed route, and afterwards it can do no better
    than the oracle. So the best route is the Bayes-optimal policy.
    """
    best: tuple[int, ...] = (0,) * episodes
    # Episode, step, cell, the goals still possible, and the hits so far summed over all goals.
    stack = [(0, 0, (0, 0), frozenset(goals(size)), best)]
    for _ in range(_SEARCH_BUDGET):
        if not stack:
            return [hits / len(goals(size)) for hits in best]
        episode, step, (x, y), left, hits = stack.pop()
        best = max(best, hits, key=sum)
        if step == steps:
            episode, step, x, y = episode + 1, 0, 0, 0
        if episode == episodes:
            continue
        later = (episodes - episode - 1) * sum(_direct_hits(goal, steps) for goal in left)
        if sum(hits) + _most_hits(left, (x, y), steps - step) + later <= sum(best):
            continue
        cells = [(x + dx, y + dy) for dx, dy in MOVES[1:]]
        # New cells go on top of the stack, so that a good route soon prunes the rest.
        for cell in sorted(cells, key=lambda cell: (cell in left, -cell[1], cell[0])):
            if cell in left:
                gain = [0] * episode + [steps - step]
                gain += [_direct_hits(cell, steps)] * (episodes - episode - 1)
                more = tuple(old + new for old, new in zip(hits, gain, strict=True))
                stack.append((episode, step + 1, cell, left - {cell}, more))
            elif min(cell) >= 0 and max(cell) < size:
                stack.append((episode, step + 1, cell, left, hits))
    return None


def _direct_hits(goal: Cell, steps: int) -> int:
    return max(0, steps + 1 - sum(goal))


def _most_hits(left: frozenset[Cell], here: Cell, steps: int) -> int:
    """An upper bound for the rest of an episode: each step tries at most one new cell."""
    arrival = total = 0
    for distance in sorted(abs(x - here[0]) + abs(y - here[1]) for x, y in left):
        arrival = max(arrival + 1, distance)
        total += max(0, steps + 1 - arrival)
    return total

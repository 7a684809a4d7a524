"""The built-in solver: probabilities and returns in each state of a sparse chain."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse import csgraph, linalg
from threadpoolctl import threadpool_limits

from beliefrl.verify.finite import FiniteModel
from beliefrl.verify.labels import RESET
from beliefrl.verify.properties import Property, satisfied

Values = Float[np.ndarray, " state"]
States = Bool[np.ndarray, " state"]
_DIRECT_STATES = 2000


def probability(chain: FiniteModel, asked: Property) -> float:
    hold, target = (satisfied(x, chain.labels) for x in (asked.hold, asked.target))
    if asked.last is None:
        values = reachability(chain, hold, target)
    else:
        values = 1.0 * target
        for _ in range(asked.last - asked.first):
            values = np.where(target, 1, hold * (chain.transitions @ values))
        for _ in range(asked.first):
            values = hold * (chain.transitions @ values)
    reached = float(np.clip(chain.initial @ values, 0, 1))
    return 1 - reached if asked.negated else reached


def reachability(chain: FiniteModel, hold: States, target: States, discount: float = 1) -> Values:
    """E[discount^(steps until the target)], over the paths that stay in `hold` until then."""
    unknown = _can_reach(chain, hold, target) & ~target
    return target + _solve(
        chain, unknown, discount * (chain.transitions @ (1.0 * target)), discount
    )


def returns(chain: FiniteModel, discount: float = 1) -> Values:
    """The reward until the reset state; undiscounted, NaN where that might never come."""
    ended, everywhere = chain.labels[RESET], np.ones(chain.states, bool)
    endless = np.zeros_like(ended)
    if discount == 1:
        endless = _can_reach(chain, ~ended, ~_can_reach(chain, everywhere, ended))
    return np.where(endless, np.nan, _solve(chain, ~ended & ~endless, chain.rewards, discount))


def _can_reach(chain: FiniteModel, through: States, target: States) -> States:
    if not target.any():
        return target
    backwards = (sparse.diags_array(1.0 * through) @ chain.transitions).T.tocsr()
    backwards.eliminate_zeros()
    distances = csgraph.dijkstra(
        backwards, indices=np.flatnonzero(target), unweighted=True, min_only=True
    )
    return np.isfinite(distances)


def _solve(chain: FiniteModel, unknown: States, gain: Values, discount: float) -> Values:
    """x = gain + discount P x on `unknown`, with x = 0 elsewhere."""
    values, states = np.zeros(chain.states), np.flatnonzero(unknown)
    if not len(states):
        return values
    _, component = csgraph.connected_components(
        chain.transitions[states][:, states], connection="strong"
    )
    # Components are numbered in topological order, in which elimination fills in nothing.
    states = states[np.argsort(component, kind="stable")]
    system = sparse.eye_array(len(states)) - discount * chain.transitions[states][:, states]
    if np.bincount(component).max() > _DIRECT_STATES:
        values[states], converged = _iterate(system, gain[states])
        if converged:
            return values
    factors = linalg.splu(system.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
    values[states] = factors.solve(gain[states])
    return values


def _iterate(system: sparse.csr_array, gain: Values) -> tuple[Values, bool]:
    values = np.zeros_like(gain)
    # On a busy machine, BLAS's threads wait for each other a hundred times longer than they work.
    with threadpool_limits(1):
        for _ in range(20):
            # Where gains are tiny beside the values, rounding sets the least residual.
            least = 1e-14 * np.linalg.norm(values)
            values, failed = linalg.lgmres(system, gain, values, rtol=1e-12, atol=least, maxiter=10)
            if not failed:
                break
    return values, not failed

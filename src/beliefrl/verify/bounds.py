"""How far latent values can lie from real ones, given the local losses.

The bounds are those of Delgrange, Nowé and Pérez (2022). Rewards are scaled to a range of 1, and
every gap is a mean over the real system's stationary distribution.
"""

from typing import NamedTuple


class Losses(NamedTuple):
    reward: float
    """L_R = E |r - latent reward|"""
    transition: float
    """L_P = E TV(law of the next code, latent row), which is at most E (1 - P(next code))."""


def return_gap(losses: Losses, discount: float, value_range: float) -> float:
    """|V - latent V| <= (L_R + gamma K_V L_P) / (1 - gamma), with K_V the range of latent V."""
    return (losses.reward + discount * value_range * losses.transition) / (1 - discount)


def reachability_gap(losses: Losses, discount: float) -> float:
    """gamma L_P / (1 - gamma), for E[gamma^(hitting time)] and for label bisimulation alike."""
    return discount * losses.transition / (1 - discount)


def reward_bisimulation(losses: Losses, discount: float, reward_range: float) -> float:
    """d(s, its code) <= L_R + gamma L_P K_R / (1 - gamma), with K_R the latent rewards' range.

    The largest distance between two latent rows is taken as 1, which the reset state attains.
    """
    return losses.reward + reward_range * reachability_gap(losses, discount)

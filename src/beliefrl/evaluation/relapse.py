"""Noticing that a run has ended on a worse agent than it once had."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

_OF_THE_GAIN = 0.02


def relapse(metrics: Mapping[str, Float[np.ndarray, " iteration"]]) -> str | None:
    """What to say if the last evaluation is clearly below the best one."""
    if not {"frames", "eval/return", "eval/high"} <= metrics.keys():
        return None
    returns, margins = metrics["eval/return"], metrics["eval/high"] - metrics["eval/return"]
    if not len(evaluated := np.flatnonzero(~np.isnan(returns))):
        return None
    best, last = np.nanargmax(returns), evaluated[-1]
    # Where trials hardly differ, any fall is beyond the intervals, so it must also be of some size.
    gain = returns[best] - np.nanmin([returns, metrics.get("train/return", returns)])
    least = max(math.hypot(margins[best], margins[last]), _OF_THE_GAIN * gain)
    if not returns[best] - returns[last] > least:
        return None
    return (
        f"Its last evaluation, {returns[last]:.5g}, is clearly below the {returns[best]:.5g} at "
        f"{metrics['frames'][best]:,.0f} frames. Use that agent with --checkpoint best, or train "
        "for longer."
    )

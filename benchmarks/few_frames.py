"""VariBAD against RL², which lacks only the belief, where frames are few."""

from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common import Results, main, study, table


def returns(scratch: Path) -> Results:
    found: Results = {}
    for x in sorted(study("few_frames", scratch / "study")[1], key=lambda x: x["seed"]):
        of_family = found.setdefault(x["env"], {"frames": x["frames"]})
        of_family.setdefault(x["method"], []).append(x["evaluation"]["trial_return"])
    return found


def render(results: Results) -> str:
    rows = []
    for env, found in results["returns"].items():
        pair = found["varibad"], found["rl2"]
        low, high = stats.ttest_ind(*pair, equal_var=False).confidence_interval()
        lead = f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"
        rows.append([env, f"{found['frames']:,.0f}", *(f"{np.mean(x):.1f}" for x in pair), lead])
    return table(["Family", "Frames", "`varibad`", "`rl2`", "Lead (95% interval)"], rows)


if __name__ == "__main__":
    main("few_frames", {"returns": returns}, render)

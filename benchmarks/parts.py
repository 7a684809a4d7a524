"""Parts under VariBAD: convolutions on a hidden goal in pictures, and the three examples."""

import json
from pathlib import Path

from benchmarks.common import BELIEFRL, Results, execute, main, side_by_side, table

SEEDS = range(3)
PICTURES = "benchmarks/families/pictured.py:PicturedGrid"
NO_PIXEL_CHANGE = ("--frames", 4e5, "--decoder.state", "none", "--encoder.change-embedding", 0)
ROWS = {
    "pictures": {
        "`varibad`, convolutional": (
            "varibad",
            PICTURES,
            *NO_PIXEL_CHANGE,
            "--encoder.observation=convolutional",
        ),
        "`varibad`, flat": ("varibad", PICTURES, *NO_PIXEL_CHANGE),
        "`memoryless`": ("memoryless", PICTURES, "--frames", 4e5),
    },
    "examples": {
        "`leaky_memory.py`": ("examples/leaky_memory.py:LEAKY", "gridworld"),
        "`reward_loss.py`": ("examples/reward_loss.py:PREDICTIVE", "gridworld"),
        "`fourier_encoder.py`": ("examples/fourier_encoder.py:FOURIER", "gridworld"),
    },
}


def measure(part: str, scratch: Path) -> Results:
    def job(item: tuple[int, tuple[str, int]], cores: list[int]) -> float:
        (name, seed), out = item[1], scratch / str(item[0])
        asked = ROWS[part][name]
        execute(*BELIEFRL, "train", *asked, "--out", out, "--seed", seed, cores=cores)
        scoring = ("--method", asked[0], "--trials", 1050, "--json")
        scored = execute(*BELIEFRL, "evaluate", out, *scoring, cores=cores)
        return json.loads(scored.lines[-1][1])["trial_return"]

    runs = side_by_side(job, enumerate((name, seed) for name in ROWS[part] for seed in SEEDS))
    return {name: runs[i * len(SEEDS) :][: len(SEEDS)] for i, name in enumerate(ROWS[part])}


def render(results: Results) -> str:
    families = {"pictures": "pictures, 400,000 frames", "examples": "`gridworld`, its preset"}
    rows = [
        [family, name, ", ".join(f"{x:.1f}" for x in runs)]
        for part, family in families.items()
        for name, runs in results[part].items()
    ]
    return table(["Family", "Agent", "Return by seed (Bayes-optimal 37.2)"], rows)


if __name__ == "__main__":
    main("parts", {x: lambda scratch, x=x: measure(x, scratch) for x in ROWS}, render)

"""The built-in families with and without their presets."""

from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.common import Results, main, side_by_side, table, train_and_evaluate

SEEDS = range(3)
TRIALS = {
    "gridworld": 420,
    "bandit": 500_000,
    "semicircle": 4096,
    "point-robot": 4096,
    "wind": 4096,
    "relay": 270,
    "ring-grid": 270,
    "cheetah-vel": 128,
}
# Left alone, the default would take three times the frames of the preset.
LIMITS = {"cheetah-vel": ("--frames", 2_000_000)}


def family(env: str, scratch: Path) -> Results:
    def run(job: tuple[str, str, int], cores: list[int]) -> Results:
        method, preset, seed = job
        flags = ("--preset", preset, "--seed", seed, *LIMITS.get(env, ()))
        out, asked = scratch / f"{method}{preset}{seed}", {"trials": TRIALS[env], "split": "train"}
        result = train_and_evaluate(out, method, env, *flags, cores=cores, **asked)
        return {key: result[key] for key in ("trial_return", "frames")}

    jobs = [("varibad", preset, seed) for preset in ("default", "none") for seed in SEEDS]
    floor, *runs = side_by_side(run, [("memoryless", "default", 0), *jobs])
    return {"memoryless": floor, "default": runs[: len(SEEDS)], "none": runs[len(SEEDS) :]}


def render(results: Results) -> str:
    rows = []
    for env in filter(results.__contains__, TRIALS):
        found, cells, means = results[env], [], []
        for runs in (found["default"], found["none"]):
            returns, digits = [x["trial_return"] for x in runs], 3 if env == "bandit" else 1
            each = ", ".join(f"{x:.{digits}f}" for x in returns)
            means.append(mean(returns))
            cells += [
                f"{means[-1]:.{digits}f} ({each})",
                f"{max(x['frames'] for x in runs) / 1e6:.1f}M",
            ]
        floor = found["memoryless"]["trial_return"]
        share = (means[1] - floor) / (means[0] - floor)
        rows.append([f"`{env}`", f"{floor:.1f}", *cells, f"{share:.0%}"])
    header = ["Family", "Memoryless", "Its preset (seeds)", "Frames", "`--preset none`", "Frames"]
    return table([*header, "Share of the preset's gain"], rows)


if __name__ == "__main__":
    main("presets", {env: partial(family, env) for env in TRIALS}, render, needed=("gridworld",))

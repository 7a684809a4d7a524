"""Other libraries' recurrent PPO. Each runs in its own virtual environment, as

    python -m benchmarks.peers.NAME FAMILY SEED SETTINGS_AS_JSON

and prints the return of its likeliest actions as it trains, as `beliefrl train` does.
"""

import json
import sys
from types import SimpleNamespace

FRAMES_BETWEEN_EVALUATIONS = 50_000


def arguments() -> tuple[str, int, SimpleNamespace]:
    family, seed, settings = sys.argv[1:]
    return family, int(seed), SimpleNamespace(**json.loads(settings))


def report(frames: int, most: int, trial_return: float) -> None:
    print(f"\n{frames:,} of {most:,} frames, return {trial_return:.5g}", flush=True)

"""What every method must do, in both kinds of environment."""

import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import targets
from c_programs import self_tested
from helpers import ROOT, TESTS, assert_same_run, flags

import beliefrl
from beliefrl.methods.registry import built_in

OUTSIDE = f"{ROOT}/examples/tally.py:TALLY"
ONLY_FORM = {"dqn": "discrete", "sac": "continuous", "mql": "continuous", "drqv2": "images"}
ONLY_FORM[OUTSIDE] = "discrete"
# One of each kind of learner is in every test run.
QUICK = {"varibad": "compiled", "sac": "compiled", "mql": "host", OUTSIDE: "host"}
SHORT = {"run.frames": 800, "run.trials_per_iteration": 8, "run.evaluations": 4}
SHORT |= {"run.evaluation_trials": 8, "run.workers": 0}
VIRTUAL = {"virtual.start_ratio": 0.5}
MORE = {"sdvt": VIRTUAL, "ldm": VIRTUAL, "drqv2": {"td.batch_steps": 8}}
# At the worst moment: all but the third checkpoint itself is on disk.
KILLED_WHILE_SAVING = """
import os, sys
from beliefrl.cli.main import main
from beliefrl.training import checkpoints as saving

def save_or_die(path, *rest, save=saving.save_tree, checkpoints=[]):
    checkpoints += [path] * (path.parent.name == "checkpoints")
    os.kill(os.getpid(), 9) if len(checkpoints) == 3 else save(path, *rest)

saving.save_tree = save_or_die
main(sys.argv[1:])
"""


def cases():
    """Each method meets both kinds of environment, and both kinds of action if it can."""
    for index, method in enumerate([*built_in(), OUTSIDE]):
        for place, kind in enumerate(("compiled", "host")):
            form = ONLY_FORM.get(method, ("discrete", "continuous")[(index // 2 + place) % 2])
            marks = [pytest.mark.slow] * (QUICK.get(method) != kind)
            yield pytest.param(method, kind, form, marks=marks, id=f"{Path(method).name}-{kind}")


@pytest.mark.parametrize(("method", "kind", "form"), [*cases()])
def test_a_method_survives_a_kill_and_exports_what_it_learned(tmp_path, method, kind, form):
    env, settings = f"targets:{kind}_{form}", SHORT | MORE.get(method, {})
    named = {"method": method} if method == OUTSIDE else {}
    data = (
        targets.random_logs(form, tmp_path / "logs.csv")
        if method in ("borel", "hindsight")
        else None
    )
    whole = beliefrl.train(
        method, env, out=tmp_path / "whole", data=data, config=settings, progress=False
    )
    run = beliefrl.Run(tmp_path / "killed")
    command = ["train", method, env, "--out", run.path, *flags(settings)]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, *command, *["--data", data] * bool(data)],
        cwd=TESTS,
        capture_output=True,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert 0 < run.frames < whole.frames
    assert_same_run(beliefrl.resume(run, progress=False, **named), whole)

    evaluation = beliefrl.evaluate(run, trials=8, **named)
    assert -70 < evaluation.trial_return < 0 and len(evaluation.episode_returns) == 2
    assert "<img" in beliefrl.report(run, **named).read_text(encoding="utf-8")
    folder = beliefrl.export(run, out=tmp_path / "export", **named)
    agents = [beliefrl.load(run, **named), runpy.run_path(str(folder / "agent.py"))["Agent"]()]
    if method != "oracle":
        assert "passed" in self_tested(
            beliefrl.export(run, out=tmp_path / "c", format="c", **named)
        )
    for trial, task in enumerate(np.linspace(-2, 2, 6)):
        world = targets.InPython(form, task)

        def agreed(observation, world=world):
            loaded, exported = (agent.act(observation) for agent in agents)
            assert world.action_space.contains(exported) and type(exported) is type(loaded)
            np.testing.assert_allclose(exported, loaded, atol=1e-5)
            return loaded

        for agent in agents:
            agent.new_task(task if method == "oracle" else None)
        for episode in range(2):
            for _, _, reward, seen, *ends in targets.steps_of(world, agreed, 2 * trial + episode):
                for agent in agents:
                    agent.observe(seen, reward, any(ends))
        # Where actions are discrete and the policy is still dull, only the memory can differ.
        np.testing.assert_allclose(*(x._vectors["memory"] for x in agents), atol=1e-4)


def test_the_outside_method_is_short_and_learns(tmp_path):
    assert len(Path(OUTSIDE.rpartition(":")[0]).read_text().splitlines()) < 100
    run = beliefrl.train(OUTSIDE, "bandit", out=tmp_path / "run", progress=False)
    evaluation = beliefrl.evaluate(run, trials=20_000, method=OUTSIDE)
    assert evaluation.trial_return > 5.8 > evaluation.references["random"] + 0.7

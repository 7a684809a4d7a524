import runpy

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest
from helpers import assert_same_run, refusal, same

import beliefrl
from beliefrl.envs.host.mini_grid import Layout, MiniGrid
from beliefrl.reporting.mazes import seen_cells
from beliefrl.store.metrics import read_columns
from beliefrl.training.setup import plan
from beliefrl.training.stopping import Stopper

MEMORY = "minigrid:MiniGrid-MemoryS7-v0"
SHORT = {"env.max_episode_steps": 6, "run.frames": 400, "run.trials_per_iteration": 4}
SHORT |= {"run.evaluations": 2, "run.evaluation_trials": 4, "run.workers": 0}
LAYERED = SHORT | {"ppo.minibatches": 1, "policy.output_gain": 1, "policy.vision": "attention"}


def world(name, seed=0, **settings):
    return MiniGrid(f"MiniGrid-{name}", **settings).family().make_env(Layout(seed))


@pytest.mark.parametrize(
    "name", ["KeyCorridorS3R1-v0", "MultiRoom-N2-S4-v0", "Fetch-5x5-N2-v0", "DoorKey-5x5-v0"]
)
def test_every_step_is_minigrid_s_own_and_the_layout_lasts(name):
    ours, theirs, rng = world(name), gymnasium.make(f"MiniGrid-{name}"), np.random.default_rng(0)
    starts = set()
    for seed in np.repeat(range(4), 4).tolist():
        ours.set_task(Layout(seed))
        view, ended = ours.reset()[0], False
        assert (view == theirs.reset(seed=seed)[0]["image"]).all()
        starts.add((seed, ours.simulator.hash()))
        for action in rng.integers(6, size=60):
            (view, *outcome, info), (shown, *expected, _) = ours.step(action), theirs.step(action)
            assert (view == shown["image"]).all() and view in ours.observation_space
            assert outcome == expected and info["success"] == (outcome[0] > 0)
            if ended := any(outcome[1:]):
                break
        assert ended or ours.simulator.step_count == 60
    assert len(starts) == 4 and len({layout for _, layout in starts}) > 1


def test_n4_s5_has_four_rooms_and_no_test_layout_is_trained_on():
    family, rng = MiniGrid("MiniGrid-MultiRoom-N4-S5-v1").family(), np.random.default_rng(0)
    env = family.make_env(Layout(0))
    env.reset()
    assert (len(env.simulator.rooms), family.max_episode_steps, family.episodes_per_trial) == (
        4,
        80,
        4,
    )
    draws = [(family.sample_task(rng), family.sample_test_task(rng)) for _ in range(50)]
    assert {(train.seed % 2, test.seed % 2) for train, test in draws} == {(0, 1)}


def test_a_shorter_limit_is_minigrid_s_too():
    env = world("Empty-5x5-v0", max_episode_steps=10)
    env.reset()
    assert [env.step(action)[1] for action in (2, 2, 1, 2, 2)][-1] == pytest.approx(
        1 - 0.9 * 5 / 10
    )


def test_each_babyai_mission_keeps_its_own_time_limit():
    family, theirs = MiniGrid(name := "BabyAI-GoToSeqS5R2-v0").family(), gymnasium.make(name)
    ours, limits = family.make_env(Layout(0)), set()
    for seed in range(8):
        ours.set_task(Layout(seed))
        ours.reset()
        theirs.reset(seed=seed)
        assert ours.simulator.max_steps == theirs.unwrapped.max_steps <= family.max_episode_steps
        limits.add(ours.simulator.max_steps)
    assert len(limits) > 1


def test_obstacles_move_differently_in_each_episode():
    env = world("Dynamic-Obstacles-8x8-v0")
    env.reset(seed=0)
    grids = [
        (env.reset(), env.simulator.hash(), env.step(0), env.simulator.hash())[1::2]
        for _ in range(3)
    ]
    assert [len(set(column)) for column in zip(*grids, strict=True)] == [1, 3]


def test_the_report_s_map_is_the_true_one():
    env, rng = world("MultiRoom-N4-S5-v1", seed=3), np.random.default_rng(0)
    env.reset()
    truth = env.simulator.grid.encode()
    steps = [env.step(action) for action in rng.choice([0, 1, 2, 5], 79)]
    cells = seen_cells(np.array([x[0] for x in steps]), np.array([x[4]["poses"][1] for x in steps]))
    assert len(cells) > 12 and all(tuple(truth[place][:2]) == cell for place, cell in cells.items())


@pytest.mark.parametrize(
    "method", ["dqn", "memoryless", "rl2", "sdvt", "ldm", "varibad-off-policy"]
)
def test_other_methods_fit_it(method):
    setup = plan(method, MEMORY, "default", 0, {"env.max_episode_steps": 6, "run.workers": 0})
    setup.close()
    assert setup.record.spec.grid == (7, 7) and setup.warnings == []


@pytest.fixture(scope="module")
def layered(tmp_path_factory):
    out = tmp_path_factory.mktemp("layered") / "run"
    return beliefrl.train("bimrl", MEMORY, out=out, preset="full", config=LAYERED, progress=False)


@pytest.mark.slow
def test_an_agent_with_memory_resumes_exactly(tmp_path, layered, monkeypatch):
    reasons = iter([None, None, None, "a test"])
    with monkeypatch.context() as patched:
        patched.setattr(Stopper, "reason", lambda self: next(reasons))
        run = beliefrl.train(
            "bimrl", MEMORY, out=tmp_path, preset="full", config=LAYERED, progress=False
        )
    assert not run.finished and beliefrl.resume(run, progress=False).finished
    assert_same_run(run, layered)


def play(agents):
    """Each agent's actions on the first one's path, through two trials on one layout."""
    env, trials = world("MemoryS7-v0", max_episode_steps=6), []
    for _ in range(2):
        trials.append([])
        for agent in agents:
            agent.new_task()
        rng = np.random.default_rng(0)
        for _ in range(4):
            view, ended = env.reset()[0], False
            while not ended:
                trials[-1].append([int(agent.act(view)) for agent in agents])
                view, reward, terminated, truncated, _ = env.step(action := rng.integers(3))
                ended = terminated or truncated
                for agent in agents:
                    agent.observe(view, reward, ended, action=action)
    assert trials[0] == trials[1]
    return np.transpose(trials[0])


def exported(run, out, **options):
    return runpy.run_path(str(beliefrl.export(run, out=out, **options) / "agent.py"))["Agent"]()


def test_an_agent_with_memory_exports(tmp_path, layered):
    agents = [beliefrl.load(layered), exported(layered, tmp_path)]
    loaded, from_onnx = play(agents)
    assert (loaded == from_onnx).all() and len(set(loaded)) > 1
    np.testing.assert_allclose(*(agent._vectors["memory"] for agent in agents), atol=1e-3)


def test_the_report_shows_episodes_visits_modules_and_reads(layered):
    page = beliefrl.report(layered).read_text(encoding="utf-8")
    for title in (
        "The episodes of a trial",
        "Visits",
        "Active modules",
        "What memory reads attend to",
    ):
        assert f"<h2>{title}</h2>" in page


@pytest.mark.slow
def test_either_branch_is_loaded_and_returns_leave_the_bonus_out(tmp_path, layered, capsys):
    settings = LAYERED | {"branches.exploit_share": 0.5, "branches.evaluated": "exploitation"}
    settings |= {"bonus.kind": "bebold", "core.levels": "control", "policy.inputs": "state"}
    # No goal is within reach of two steps, so that all that could be counted is the bonus.
    settings |= {"env.max_episode_steps": 2, "run.frames": 96}
    run = beliefrl.train("rl2", MEMORY, out=tmp_path / "run", config=settings, progress=False)
    metrics = read_columns(tmp_path / "run" / "metrics.csv")
    assert np.nanmax(metrics["bonus/return"]) > 0 and not metrics["train/return"].any()
    result = beliefrl.evaluate(run, branch="exploration", trials=2)
    assert result.trial_return == 0 and result.protocol.endswith("the exploration branch")
    agents = [beliefrl.load(run, branch=x) for x in (None, "exploitation", "exploration")]
    default, exploiting, exploring, from_onnx = play(
        [*agents, exported(run, tmp_path / "e", branch="exploration")]
    )
    assert same(default, exploiting) and same(exploring, from_onnx) and not same(default, exploring)
    assert "one policy" in refusal(capsys, "evaluate", layered.path, "--branch", "exploration")

import json
import runpy
from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_run, latest_checkpoint, refusal, same
from log_samples import CORRIDOR_HEADER, corridor_reward, corridor_rows, save
from safetensors.numpy import load_file

import beliefrl
from beliefrl.collection.compiled import CompiledCollector
from beliefrl.reporting.beliefs import queries
from beliefrl.store.agents import load_policy, rebuild_learner
from beliefrl.store.folder import Folder
from beliefrl.training.setup import plan
from beliefrl.training.stopping import Stopper

SMALL = {
    "run.trials_per_iteration": 48,
    "run.frames": 200_000,
    "run.evaluations": 4,
    "run.evaluation_trials": 4,
    "belief.pretrain_frames": 120_000,
    "belief.updates": 4,
    "belief.batch_trials": 12,
    "belief.learning_rate": 1e-2,
    "encoder.hidden_size": 16,
    "decoder.state": "none",
    "decoder.layers": 32,
    "decoder.reward_inputs": "next_state",
    "policy.layers": 32,
    "td.updates": 16,
    "td.learning_rate": 3e-3,
    "td.target_rate": 0.05,
}


class Corridor(beliefrl.CompiledEnv):
    episodes_per_trial, max_episode_steps, reward_values = 2, 8, (0, 1)
    observation_space, action_space = spaces.Box(-2, 2, (1,)), spaces.Discrete(3, start=-1)

    def tasks(self, split):
        return [-2.0, 2.0]

    def sample_task(self, key):
        return 2.0 * jax.random.rademacher(key, ())

    def reset(self, task, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, task, state, action, key):
        cell = jnp.clip(state + action, -2, 2)
        return cell, cell, cell[0] == task, False, {}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    rows = corridor_rows(("left", "right", "left again"), slip=0.3)
    return save(tmp_path_factory.mktemp("logs") / "logs.csv", rows, CORRIDOR_HEADER)


def train(out, file, settings=None, env=None, **more):
    settings = SMALL | {"data.test_tasks": "left_again", "td.conservative": 0.1} | (settings or {})
    more = {"reward": corridor_reward, "progress": False} | more
    return beliefrl.train("borel", env, data=file, out=out, config=settings, **more)


@pytest.fixture(scope="module")
def run(tmp_path_factory, file):
    return train(tmp_path_factory.mktemp("borel") / "run", file, {"run.keep_checkpoints": 4})


def searches(run):
    """Keeping to one end earns 3.5 an episode. Turning back from an empty one earns up to 5."""
    first, second = beliefrl.evaluate(run, env=Corridor()).episode_returns
    return first >= 4.5 and second == 7


def test_with_no_simulator_it_learns_a_search_that_no_log_shows(run, capsys):
    assert "Returns cannot be measured" in refusal(capsys, "evaluate", run.path)
    assert searches(run)
    page = beliefrl.report(run).read_text(encoding="utf-8")
    assert (
        "not measured" in page and "returns cannot be measured" in page and "Held-out tasks" in page
    )


def test_the_policy_phase_leaves_the_belief_model_alone(run):
    *_, early, late = map(load_file, sorted((run.path / "checkpoints").iterdir()))
    changed = {
        name.split(".")[1]
        for name in late
        if name.startswith("policy.") and not same(early[name], late[name])
    }
    assert changed == {"network", "input_moments", "progress"}


def test_every_phase_resumes_exactly_and_only_on_the_same_logs(tmp_path, file, monkeypatch):
    settings = {"mixing.rewards": "learned", "reward_model.frames": 30_000, "run.frames": 230_000}
    whole = train(tmp_path / "whole", file, settings, reward=None)
    assert searches(whole)
    calls = iter(range(1, 10_000))
    monkeypatch.setattr(
        Stopper, "reason", lambda self: "a test" if next(calls) in (20, 100, 250) else None
    )
    broken = train(tmp_path / "broken", file, settings, reward=None)
    other = save(
        tmp_path / "other.csv", corridor_rows(("left", "right", "left again")), CORRIDOR_HEADER
    )
    with pytest.raises(beliefrl.UsageError, match="not the data"):
        beliefrl.resume(broken, data=other)
    stops = []
    for data in (None, None, beliefrl.data_convert(file, out=tmp_path / "moved.npz")):
        stops.append(broken.frames)
        beliefrl.resume(broken, data=data, progress=False)
    assert stops[0] < 30_000 < stops[1] < 150_000 < stops[2] < 230_000
    assert_same_run(whole, broken)


def test_held_out_tasks_never_reach_training(tmp_path, file, run):
    rows = corridor_rows(("left", "right", "left again"), slip=0.3)
    for row in rows:
        if row[0] == "left again":
            row[2:] = row[2] + 100, 7, 0.25, row[5] + 100, row[7], False
    rows += [["left again", 999, 0, 0, 0, 0, False, step == 20] for step in range(21)]
    other = train(
        tmp_path / "run",
        save(tmp_path / "logs.csv", rows, CORRIDOR_HEADER),
        {"run.keep_checkpoints": 4},
    )
    assert same(*(load_file(latest_checkpoint(x)) for x in (run, other)))


def test_a_familys_own_test_tasks_are_held_out_and_it_steps_only_to_evaluate(tmp_path, monkeypatch):
    class Split(Corridor):
        def tasks(self, split):
            return [-2.0, 2.0] if split == "train" else [1.0]

    rows = corridor_rows(("left", "right", "right 1"), episodes=4)
    rows = [[*row, {"left": -2, "right": 2}.get(row[0], 1)] for row in rows]
    file, played, collect = (
        save(tmp_path / "logs.csv", rows, [*CORRIDOR_HEADER, "task_param"]),
        [],
        CompiledCollector.collect,
    )
    monkeypatch.setattr(
        CompiledCollector, "collect", lambda *given: played.append(given[2]) or collect(*given)
    )
    run = beliefrl.train(
        "borel", Split(), data=file, out=tmp_path / "run", config=SMALL | {"run.frames": 130_000}
    )
    assert json.loads((run.path / "run.json").read_text())["logs"]["held_out"] == ["right 1"]
    assert [(x.split, x.deterministic) for x in played] == [("test", True)] * 4


@pytest.mark.slow
def test_mixing_teaches_that_an_empty_goal_means_the_other_one(tmp_path):
    file = save(tmp_path / "logs.csv", corridor_rows(), CORRIDOR_HEADER)
    settings = SMALL | {
        "run.frames": 121_000,
        "mixing.episodes": "first_half",
        "mixing.share": 0.63,
    }

    def left_and_right(name, reward):
        run = beliefrl.train(
            "borel", data=file, out=tmp_path / name, config=settings, reward=reward
        )
        folder, agent = Folder(run), beliefrl.load(run)
        policy, _ = load_policy(
            folder.last_agent_file, rebuild_learner(folder.read_record(), None)[1]
        )
        agent.new_task()
        for cell, following in ((0, -1), (-1, -2), (-2, -2)):
            agent.act([cell])
            agent.observe([following], 0, False, action=-1)
        noise = np.random.default_rng(0).standard_normal((50, 8), np.float32)
        return policy.expected_reward(
            agent.belief, noise, queries([[-1], [1]], [[0], [2]], [[-2], [2]])
        )

    left, right = left_and_right("mixed", corridor_reward)
    assert left < 0.1 and right > 0.9
    # Every visit to either end was paid, so the unmixed model still expects the empty one to pay.
    assert left_and_right("unmixed", None)[0] > 0.9


def test_an_offline_agent_exports(tmp_path, run):
    folder = beliefrl.export(run, out=tmp_path / "export")
    agents, cell, actions = (
        [beliefrl.load(run), runpy.run_path(str(folder / "agent.py"))["Agent"]()],
        0,
        [],
    )
    for agent in agents:
        agent.new_task()
    for _ in range(6):
        loaded, exported = (agent.act([cell]) for agent in agents)
        actions.append(int(exported))
        assert loaded == exported
        cell = int(np.clip(cell + loaded, -2, 2))
        for agent in agents:
            agent.observe([cell], 0, False)
    assert set(actions) >= {-1, 1}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("borel gridworld", "learns from logs"),
        ("varibad gridworld --data LOGS", "reads no logs"),
        ("varibad", "needs an environment"),
        ("borel gridworld --data LOGS", "logs.csv has 1 obs columns, but the environment has 2"),
        ("borel test_borel:Corridor --data LOGS --data.actions continuous", "environment decides"),
        ("borel helpers:Doors --data LOGS", "row 6, column episode: this episode has 8 steps"),
        (
            "borel helpers:Doors --data LOGS --env.max-episode-steps 8 --env.reward-scale 2",
            "column reward is 1, but the environment pays only",
        ),
        ("borel --data LOGS --data.action-low 0", "column action is -1"),
        ("borel --data LOGS --data.test-tasks left right", "only one task, 'left again'"),
        ("borel --data LOGS --data.test-tasks lefft", "Did you mean 'left'"),
        ("borel --data LOGS --mixing.rewards function", "needs --reward"),
        (
            "borel --data LOGS --reward log_samples:corridor_rows",
            "reward function failed on task 'left'",
        ),
        ("borel --data LOGS --policy.inputs state task", "tasks are not numbers"),
        ("borel --data LOGS --run.stop plateau", "cannot stop on a plateau"),
        ("borel --data nowhere.csv", "does not exist"),
        ("sac gridworld", "Use dqn"),
        ("dqn semicircle", "Use sac"),
    ],
)
def test_refusals(tmp_path, file, capsys, arguments, expected):
    arguments = [file if word == "LOGS" else word for word in arguments.split()]
    assert expected in refusal(capsys, "train", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tasks_that_vary_test_holds_out_are_found_by_their_rounded_numbers(tmp_path):
    header = [
        "task",
        "episode",
        "obs_0",
        "obs_1",
        "obs_2",
        "action",
        "reward",
        *CORRIDOR_HEADER[-2:],
    ]
    rows = [[f"g {g}", 0, 1, 0, 0, 0.5, -g, False, True, g] for g in (8, 8.5, 12.33)]
    settings = {"env.vary": "g=8..9", "env.vary_test": "g=12.333333,14", "run.workers": 0}
    for columns, held_out in ((["task_param"], ["g 12.33"]), (["other"], [])):
        file = save(tmp_path / "logs.csv", rows, header + columns)
        with closing(
            setup := plan(
                "borel",
                "gym:Pendulum-v1",
                "default",
                0,
                settings | {"env.max_episode_steps": 5},
                file,
            )
        ):
            assert setup.record.logs["held_out"] == held_out
            assert any("cannot be matched" in text for text in setup.warnings) == (not held_out)


def test_a_very_short_run_still_has_every_phase(file):
    setup = plan(
        "borel", None, "default", 0, {"run.frames": 2000, "mixing.rewards": "learned"}, file
    )
    ends = [0, *(phase.until_frames for phase in setup.learner.phases[:-1]), 2000]
    assert np.diff(ends).min() >= 16 * setup.config.run.trials_per_iteration

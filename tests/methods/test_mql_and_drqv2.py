"""MQL and DrQ-v2 as a user meets them."""

import json
import runpy
from contextlib import closing

import numpy as np
import pytest
from helpers import assert_same_run, fingerprint, refusal
from screens import PIXELS, SMALL, Dot, dots, play

import beliefrl
from beliefrl.agents.windowed import WindowedLearner
from beliefrl.cli.main import main
from beliefrl.core.collector import Request
from beliefrl.distillation.teaching import plan_distillation
from beliefrl.store.agents import policy_hash
from beliefrl.store.folder import Folder
from beliefrl.store.metrics import read_columns
from beliefrl.training.reopening import reopen
from beliefrl.training.setup import plan
from beliefrl.workflows.adapt import open_adapter

WRAPPING = PIXELS | {"replay.rows": 50, "run.evaluations": 6}
QUICK = {"adapt.new_updates": 2, "adapt.old_updates": 2, "adapt.old_batch_steps": 8}


@pytest.fixture(scope="module")
def pixel_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("pixels") / "run"
    return beliefrl.train("drqv2", dots(), out=out, config=WRAPPING, progress=False)


def test_updates_wait_for_data_and_shards_hold_each_row_once(pixel_run):
    metrics = read_columns(pixel_run.path / "metrics.csv")
    assert (np.isnan(metrics["loss/value"]) == (metrics["frames"] < 44)).all()
    assert np.isnan(metrics["loss/value"][0])
    names = sorted(path.stem for path in (pixel_run.path / "replay").iterdir())
    spans = np.array([name.split("-") for name in names], int)
    assert len(spans) > 1 and (spans[1:, 0] == spans[:-1, 1]).all()
    assert spans[0, 0] > 0, "shards that no checkpoint needs are deleted"


def test_a_run_that_fails_resumes_to_the_same_end(tmp_path, pixel_run, monkeypatch):
    train_from_replay, out = WindowedLearner.train_from_replay, tmp_path / "run"

    def failing(self, state, replay, trials, rng):
        if replay.frames > 150:
            raise MemoryError
        return train_from_replay(self, state, replay, trials, rng)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(WindowedLearner, "train_from_replay", failing)
        beliefrl.train("drqv2", dots(), out=out, config=WRAPPING, progress=False)
    shard = max((out / "replay").iterdir())
    shard.rename(tmp_path / "away")
    with pytest.raises(beliefrl.UsageError, match=f"{shard.name} is missing"):
        beliefrl.resume(out, env=dots(), progress=False)
    (tmp_path / "away").rename(shard)
    beliefrl.resume(out, env=dots(), progress=False)
    assert_same_run(out, pixel_run)


def test_an_export_reads_images_as_the_loaded_agent_does(tmp_path, pixel_run):
    folder = beliefrl.export(pixel_run, out=tmp_path)
    actions = []
    for agent in (beliefrl.load(pixel_run), runpy.run_path(str(folder / "agent.py"))["Agent"]()):
        agent.new_task()
        actions.append([x for seed in range(3) for x in play(agent, Dot(1), seed)["actions"]])
    np.testing.assert_allclose(*actions, atol=1e-4)
    assert np.ptp(actions[0]) > 1e-2 and actions[0][0] == actions[0][1] != actions[0][2]


def test_adapting_from_pixels_makes_a_new_run_and_leaves_the_old(tmp_path, pixel_run):
    before, agent = fingerprint(pixel_run), beliefrl.load(pixel_run)
    agent.new_task()
    episodes = [play(agent, Dot(3), seed) for seed in range(2)]
    adapted = beliefrl.adapt(pixel_run, episodes, out=tmp_path / "new", config=QUICK)
    assert fingerprint(pixel_run) == before
    assert adapted.finished and adapted.frames == pixel_run.frames
    agent = beliefrl.load(adapted)
    agent.new_task()
    assert play(agent, Dot(3), 0)["actions"][0] != episodes[0]["actions"][0]
    assert "then adapted to" in beliefrl.evaluate(adapted, trials=2).protocol
    assert "What the agent sees" in beliefrl.report(adapted).read_text()
    for call in (beliefrl.resume, lambda run: beliefrl.adapt(run, episodes, out=tmp_path / "x")):
        with pytest.raises(beliefrl.UsageError, match="that it came from"):
            call(adapted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"observations": x["observations"][:-1]}, "one observation more"),
        (lambda x: x | {"rewards": [np.nan] * len(x["rewards"])}, "step 0 is not finite"),
        (lambda x: x | {"actions": [[2.5]] * len(x["actions"])}, "outside the action space"),
        (lambda x: x | {"observations": [{"place": [0]}] * 8}, "no entry 'image'"),
        (lambda x: x | {"actions": [[1], [-1]]}, "holds each for 2 steps"),
        (lambda x: x | {"done": True}, "Unknown entry 'done'"),
        (lambda x: list(x), "An episode is a dict"),
    ],
)
def test_bad_episodes_are_refused(tmp_path, pixel_run, change, message):
    env = Dot(1)
    episode = {"observations": [env.reset(seed=0)[0]] * 3, "actions": [[0.0]] * 2}
    with pytest.raises(beliefrl.UsageError, match=rf"episodes\[0\].*{message}"):
        beliefrl.adapt(pixel_run, [change(episode | {"rewards": [0, 1]})], out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def signs(tmp_path_factory):
    """MQL with and without a context, on dots that show only their place."""
    settings = SMALL | {"run.frames": 6000, "run.trials_per_iteration": 16, "run.evaluations": 1}
    settings |= {"td.batch_steps": 32, "td.discount": 0.5, "td.learning_rate": 5e-3}
    settings |= {"inputs.ignored": "image", "td.steps": 1, "context.hidden_size": 8}
    folder = tmp_path_factory.mktemp("signs")
    return [
        beliefrl.train(
            "mql",
            dots(),
            out=folder / str(steps),
            config=settings | {"context.steps": steps},
            progress=False,
        )
        for steps in (2, 0)
    ]


def test_only_an_agent_with_a_context_solves_both_directions(signs):
    # An episode pays the distance moved in the right direction: at least 4 on average if solved.
    with_context, without = (beliefrl.evaluate(run, trials=128).episode_returns for run in signs)
    assert with_context[1] > 3.5 and abs(without[1]) < 1.5
    with pytest.raises(beliefrl.UsageError, match=r"context\.steps above 0"):
        beliefrl.evaluate(signs[1], adapt=True)


def test_evaluation_pairs_adapted_and_original_agents(signs, capsys):
    still = beliefrl.evaluate(
        signs[0], adapt=True, trials=4, config=dict.fromkeys(list(QUICK)[:2], 0)
    )
    assert still.adaptation.gain_interval == (0, 0)
    before = fingerprint(signs[0])
    main(
        [
            "evaluate",
            str(signs[0].path),
            "--env",
            "screens:dots",
            "--adapt",
            "--trials",
            "4",
            "--json",
            "--adapt.old-updates",
            "3",
            "--adapt.validation-trials",
            "0",
        ]
    )
    found = json.loads(capsys.readouterr().out)
    adaptation = found["adaptation"]
    assert adaptation["before"] == still.trial_return and adaptation["gain"] != 0
    assert found["trial_return"] == pytest.approx(adaptation["before"] + adaptation["gain"])
    assert 0 < adaptation["effective_share"] < 1 and fingerprint(signs[0]) == before


def test_an_adapted_agent_that_loses_its_validation_is_not_scored(signs):
    ruinous = {"adapt.learning_rate": 1, "adapt.new_updates": 10, "adapt.old_updates": 0}
    kept, unchecked = (
        beliefrl.evaluate(
            signs[0], adapt=True, trials=6, config=ruinous | {"adapt.validation_trials": count}
        )
        for count in (2, 0)
    )
    assert unchecked.adaptation.gain < 0 <= kept.adaptation.gain
    assert kept.adaptation.accepted < 1 == unchecked.adaptation.accepted
    assert "validated on 2 more" in kept.protocol and "Accepted" in str(kept)


def test_each_adaptation_starts_from_the_same_weights(signs):
    folder = Folder(signs[0])
    setup = reopen(folder, folder.read_record(), dots(), None)
    adapter, _ = open_adapter(folder, setup.record, setup.learner, {"adapt.old_updates": 3})
    original = policy_hash(adapter.original)
    asked = Request(np.zeros(2, np.uint32), "train", np.zeros(1, int), True)
    trials = setup.collector.collect(adapter.original, asked)
    setup.close()
    one, other = (policy_hash(adapter(trials, np.random.default_rng(0)).policy) for _ in range(2))
    assert one == other != original == policy_hash(adapter.original)


@pytest.mark.parametrize("env", ["wind", "gym:Pendulum-v1"])
def test_a_task_key_keeps_the_tasks_and_a_key_changes_the_rest(env):
    settings = {"env.max_episode_steps": 3, "run.workers": 0}
    setup = plan(
        "mql", env, "default", 0, settings | ({"env.vary": "g=1..9"} if ":" in env else {})
    )
    policy = setup.learner.policy(setup.learner.init(np.random.default_rng(0)))
    first, replayed, other = (
        setup.collector.collect(
            policy,
            Request(
                np.uint32([0, a]), "test", np.zeros(2, np.int32), False, None, np.uint32([1, b])
            ),
        )
        for a, b in ((0, 0), (1, 0), (0, 1))
    )
    setup.close()
    assert (first.task == replayed.task).all() and (first.task != other.task).all()
    assert (first.steps.action != replayed.steps.action).all()


def test_a_gym_environment_can_be_seen_through_its_pictures():
    pytest.importorskip("pygame")
    settings = {"env.pixels": True, "env.max_episode_steps": 3, "run.workers": 0}
    setup = plan("drqv2", "gym:MountainCarContinuous-v0", "default", 0, settings)
    setup.close()
    assert setup.learner.layout.picture_shape == (42, 42, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mql gridworld", "needs continuous actions"),
        ("drqv2 gridworld", "needs continuous actions"),
        ("drqv2 wind", "needs images"),
        ("drqv2 screens:dots --inputs.ignored imag", "Did you mean 'image'"),
        ("drqv2 screens:dots --inputs.embedded image", "is an image"),
        ("drqv2 screens:dots --run.image-size 7", "at least 15 pixels"),
        ("drqv2 screens:dots --replay.rows 3", "whole window"),
        ("drqv2 screens:dots --replay.rows 1e12 --frames 1e12", "Lower replay.rows"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, capsys, arguments, message):
    command = ("train", *arguments.split(), "--run.workers", 0, "--out", tmp_path / "run")
    assert message in refusal(capsys, *command)
    assert not (tmp_path / "run").exists()


def test_such_a_run_teaches_without_passing_its_memory_on(signs):
    given = (dots(), signs[0], {"right": "obs['place'][0] > 0"}, "imitation", "default", 0, {})
    with closing(setup := plan_distillation(*given)):
        assert "does not get this teacher's memory" in setup.warnings[-1]


def test_only_these_methods_adapt(tiny_run, capsys):
    assert "Only mql and drqv2" in refusal(capsys, "evaluate", tiny_run, "--adapt")
    assert "with --adapt" in refusal(capsys, "evaluate", tiny_run, "--adapt.clip", 1)

"""Plants that run on from window to window, and whose task changes meanwhile."""

import copy
import dataclasses
import itertools
from contextlib import closing, nullcontext

import gymnasium
import jax
import numpy as np
import pytest
from helpers import request
from plants import SMALL, Tank, draw, finite, high, tank
from scipy.stats import binomtest

import beliefrl
from beliefrl.cli.main import main
from beliefrl.collection.states import some_states
from beliefrl.core.needs import reads_reward
from beliefrl.errors import UsageError
from beliefrl.evaluation.label_rates import LabelReader
from beliefrl.reporting.diagnosis import diagnose
from beliefrl.reporting.source import RunData
from beliefrl.rl.ppo import against_twins
from beliefrl.training.setup import plan


def planned(family=tank, method="rl2", **settings):
    setup = plan(method, family, "default", 0, SMALL | settings)
    return setup, setup.learner.init(np.random.default_rng(0)).policy


def windows(setup, policy, count, forget=False):
    fleet, batches = setup.new_fleet(), []
    with closing(setup.collector) as collector:
        for number in range(count):
            batches.append(collector.collect_on(policy, request(8, number), fleet))
            if forget:
                collector.close()
                fleet = copy.copy(fleet)
    return batches


@pytest.fixture(scope="module")
def played():
    setup, policy = planned()
    return setup, policy, windows(setup, policy, 12)


def test_units_go_on_where_they_were_and_every_batch_has_start_ups(played):
    *_, batches = played
    ages = np.array([x.steps.observation[:, 0, 1] for x in batches])
    assert ages.max() == 220
    assert (ages == 0).any(axis=1).all()
    for before, after in itertools.pairwise(batches):
        old = after.steps.observation[:, 0, 1] > 0
        assert old.any()
        np.testing.assert_array_equal(
            after.steps.observation[old, 0], before.steps.next_observation[old, -1]
        )
        assert not after.extras.memory.hidden[~old, 0].any()


def test_the_memory_is_that_of_one_unbroken_run(played):
    _, policy, batches = played
    steps = jax.tree.map(lambda *x: np.concatenate([y[-1] for y in x]), *(x.steps for x in batches))
    steps = steps._replace(truncated=np.zeros_like(steps.truncated))
    _, expected = jax.lax.scan(lambda m, x: (policy.observe(m, x), m.hidden), policy.start(), steps)
    noted = np.concatenate([x.extras.memory.hidden[-1] for x in batches])
    np.testing.assert_allclose(noted, expected, atol=1e-5)


@pytest.mark.parametrize("cell", ["gru", "linear"])
def test_learning_replays_each_window_from_the_memory_that_it_began_with(cell):
    setup, policy = planned(**{"encoder.cell": cell})
    trials = windows(setup, policy, 2)[-1]
    assert trials.extras.memory.hidden[:, 0].any()
    memory, _ = jax.jit(lambda x: policy.unrolled(x, policy))(trials)
    np.testing.assert_allclose(memory.hidden, trials.extras.memory.hidden, atol=1e-5)


def test_units_are_rebuilt_exactly_and_workers_change_nothing(played):
    setup, policy, batches = played
    for again in (
        windows(setup, policy, 4, forget=True),
        windows(planned(**{"run.workers": 2})[0], policy, 4),
    ):
        jax.tree.map(np.testing.assert_array_equal, again, batches[:4])


def test_the_task_changes_as_often_as_asked_and_each_change_is_reported(played):
    setup, policy, batches = played
    steps = jax.tree.map(lambda *x: np.concatenate(x), *(x.steps for x in batches))
    changed = steps.next_observation[..., 2] != steps.observation[..., 2]
    assert binomtest(int(changed.sum()), changed.size, 1 / 30).pvalue > 0.01
    with closing(setup.collector) as collector:
        trials = collector.collect(policy, asked := request(8))
        drawn = collector.tasks_of(asked, trials)
    assert any(x.changes for x in drawn)
    for pumps, each in zip(trials.steps.next_observation[..., 2], drawn, strict=True):
        expected = np.full(20, each.task["pump"], np.float32)
        for before, task in each.changes:
            expected[before:] = task["pump"]
        np.testing.assert_array_equal(pumps, expected)


def test_twins_share_their_luck_and_their_advantages_lose_it(played):
    first, second = (played[2][-1].steps.next_observation[x::2] for x in (0, 1))
    np.testing.assert_array_equal(first[..., 1:], second[..., 1:])
    assert (first[..., 0] != second[..., 0]).any(axis=1).all()
    rng, valid = np.random.default_rng(0), np.ones((200, 50), bool)
    own, luck = rng.normal(size=(200, 50)), np.repeat(rng.normal(size=(100, 50)), 2, axis=0)
    # With luck of variance 25, the best weight is 25 / 26, which leaves a variance of 51 / 26.
    for spread, expected in ((5, (26 / 51) ** 0.5), (0, 1)):
        found = against_twins(own + spread * luck, valid, valid)
        assert np.corrcoef(found.ravel(), own.ravel())[0, 1] == pytest.approx(expected, abs=0.02)


def test_a_unit_that_fails_is_replaced_and_an_own_time_limit_is_named(capsys):
    class Ending(Tank):
        def step(self, action):
            seen, reward, *_, info = super().step(action)
            return seen, reward, self.pump < 1 and self.age == 25, self.age == 40, info

    family = dataclasses.replace(tank, make_env=Ending, change_every=None)
    setup, policy = planned(family)
    batches = windows(setup, policy, 5)
    assert max(x.steps.next_observation[..., 1].max() for x in batches) == 40
    assert any(x.steps.terminated.any() for x in batches)
    assert capsys.readouterr().err.count("time limit of its own") == 1


def test_a_gym_family_takes_the_three_flags_and_loses_its_time_limit():
    flags = {"env.vary": ["g=4..9"], "env.continuing": True, "env.change_every": 50}
    setup, policy = planned("gym:Pendulum-v1", **flags, **{"env.shows_reward": False})
    spec, batches = setup.record.spec, windows(setup, policy, 4)
    assert (spec.trial_steps, spec.change_every, spec.shows_reward) == (100, 50, False)
    assert "clock" not in setup.config.policy.inputs
    assert all(x.valid.all() for x in batches)
    np.testing.assert_array_equal(
        batches[3].steps.observation[-1, 0], batches[2].steps.next_observation[-1, -1]
    )


@pytest.mark.parametrize("method", ["bimrl", "rl2-off-policy"])
def test_only_a_family_that_shows_its_reward_gives_a_memory_that_reads_it(method):
    for shown in (True, False):
        family = dataclasses.replace(finite, shows_reward=shown)
        setup = plan(method, family, "default", 0, {"run.workers": 0})
        setup.close()
        policy = setup.learner.policy(setup.learner.init(np.random.default_rng(0)))
        assert reads_reward(policy, setup.record.spec) == shown


@pytest.mark.parametrize(
    ("method", "env", "settings", "cause"),
    [
        ("rl2", tank, {"encoder.cell": "gru+pooled"}, "never settle"),
        ("rl2", tank, {"policy.inputs": ["state", "clock"]}, "no clock"),
        ("oracle", tank, {}, "several tasks"),
        ("rl2", tank, {"env.episodes_per_trial": 3}, "no episodes"),
        ("rl2", tank, {"policy.max_change": [1, 2]}, "one for each of the 1"),
        ("mql", finite, {"env.shows_reward": False}, "reads it"),
        ("rl2", "gym:Pendulum-v1", {"env.change_every": 9}, "Give that too"),
        ("rl2", "gym:CartPole-v1", {"env.change_every": 9, "env.vary": "length=1..2"}, "derives"),
    ],
)
def test_what_cannot_work_is_refused(method, env, settings, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        beliefrl.train(method, env, out=tmp_path / "run", config={"run.workers": 0} | settings)
    assert not (tmp_path / "run").exists()


def test_labels_are_read_along_the_whole_of_a_longer_window(played):
    setup, policy, _ = played
    states = some_states(tank, setup.record.spec)
    reader = LabelReader({"old": "obs[1] > 45"}, setup.collector, states)
    with closing(setup.collector.longer(50)) as collector:
        assert reader(collector.collect(policy, request(2)))["old"].all()


def test_logs_are_not_collected_from_tasks_that_change(tmp_path):
    with pytest.raises(UsageError, match="several tasks"):
        beliefrl.collect(tank, out=tmp_path / "logs.csv", config={"run.workers": 0})


def test_changes_need_a_set_task_that_counts_at_once():
    class Late(Tank):
        def reset(self, **options):
            self.pump = getattr(self, "coming", self.pump)
            return super().reset(**options)

    with pytest.raises(UsageError, match="needs set_task"):
        beliefrl.TaskFamily(Tank, draw, change_every=10)
    late = dataclasses.replace(
        tank, make_env=Late, set_task=lambda env, task: setattr(env, "coming", task["pump"])
    )
    assert "count at once" in str(beliefrl.check_env(late, config={"run.workers": 0}).mistakes)
    assert not beliefrl.check_env(tank, config={"run.workers": 0}).mistakes


def test_a_method_that_cannot_carry_its_memory_says_so():
    wrapped = dataclasses.replace(
        tank, make_env=lambda task: gymnasium.wrappers.TimeLimit(Tank(task), 5), change_every=None
    )
    for method, warns in (("ldm", True), ("varibad", False)):
        family = dataclasses.replace(wrapped, set_task=None, shows_reward=True)
        with closing(plan(method, family, "default", 0, {"run.workers": 0})) as setup:
            assert any("afresh" in x for x in setup.warnings) == warns
            assert not any("time limit" in x for x in setup.warnings)


class Leaking(Tank):
    """Whatever the action, its cost grows without bound."""

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward - 0.1 * self.age**2, *rest


def test_a_unit_that_runs_away_is_replaced():
    leaking = dataclasses.replace(tank, make_env=Leaking)
    ages = np.array([x.steps.observation[:, 0, 1] for x in windows(*planned(leaking), 6)])
    assert ages.max() == 20


def flooding(observation):
    return [4.0 * (observation[1] > 30)]


def test_a_bound_past_the_steps_played_is_never_certified(tmp_path):
    claim = 'P<=0.1 [F<=60 "high"]'
    asked = {"env": tank, "labels": high, "progress": False, "episodes": 128}
    with pytest.raises(UsageError, match=r"only 20 are played\. Give --steps 60"):
        beliefrl.certify(flooding, properties=claim, **asked)
    played = beliefrl.certify(flooding, properties=claim, steps=60, **asked)
    assert played.properties[0].verdict == "fails"
    unbounded = beliefrl.certify(flooding, properties=claim.replace("<=60", ""), **asked)
    assert "only the first 20 steps" in str(unbounded.warnings)
    cut = beliefrl.certify(flooding, properties=claim, **asked | {"env": finite})
    assert "nothing of steps after 20" in str(cut.warnings)
    with pytest.raises(UsageError, match="Lengthen the window"):
        beliefrl.train("rl2", tank, out=tmp_path / "run", labels=high, require=claim, config=SMALL)


@pytest.mark.parametrize(("steps", "fails"), [(20, False), (60, True)])
def test_a_strict_certification_exits_with_its_verdict(steps, fails):
    command = ["certify", f"{__name__}:flooding", "--env", "plants:tank", "--labels", "plants:high"]
    command += ["--property", 'P<=0.1 [F "high"]', "--steps", str(steps), "--quiet"]
    main(command)
    with pytest.raises(SystemExit, match="1") if fails else nullcontext():
        main([*command, "--strict"])


def test_an_action_that_chatters_is_named(tmp_path):
    run = beliefrl.train("memoryless", tank, out=tmp_path / "run", config=SMALL, progress=False)
    steps = (data := RunData.read(run, None)).examples.steps
    swinging = steps._replace(action=0 * steps.action + 0.3 * (-1) ** np.arange(20)[None, :, None])
    chattering = dataclasses.replace(data, examples=data.examples._replace(steps=swinging))
    assert "An action chatters" not in dict(diagnose(data))
    assert "30% of its range" in dict(diagnose(chattering))["An action chatters"]

"""Environments with state that `reset(seed)` does not govern."""

import itertools
import random
import re
import time
from contextlib import closing

import gymnasium as gym
import host_envs
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Scripted, request

import beliefrl
from beliefrl.training.setup import plan
from benchmarks import stateful
from benchmarks.stateful import GUSTY, STEPS, Days, Sound

HERE = {"run.workers": 0}
UNSAFE = 'P=? [F "unsafe"]'
RESEEDED = [
    stateful.OwnGenerator,
    stateful.OwnGenerator(None),
    stateful.GeneratorInAClosure,
    stateful.ModuleGenerator,
    stateful.GeneratorAtFirstReset,
    stateful.SeededSpace,
    beliefrl.TaskFamily(lambda task: stateful.OwnGenerator(), lambda rng: rng.random()),
]


class Counting(Sound):
    """Counts, and reads the clock, without effect."""

    episodes = 0

    def __init__(self):
        self.built, self.ticket = time.time(), next(TICKETS)

    def begin(self):
        self.episodes += 1


TICKETS = itertools.count()


class Shuffled(Sound):
    def __init__(self):
        self.cards = np.arange(50)

    def begin(self):
        self.np_random.shuffle(self.cards)

    def step(self, action):
        return np.float32([0, self.cards[0]]), 0.0, False, False, {}


class Leftover(Sound):
    last = 7

    def step(self, action):
        change, self.last = abs(action - self.last), action
        return np.zeros(2, "f"), -float(change), False, False, {}


class Rewound(Days):
    def reset(self, *, seed=None, options=None):
        self.day = self.day if seed is None else -1
        return super().reset(seed=seed)


class RewoundWithTasks(Rewound):
    def sample_tasks(self, count):
        return [random.random()]

    def set_task(self, task):
        self.load = task


class RewoundLate(Rewound):
    year, calm = 1000, 600


class ReseededAtEachReset(Sound):
    def reset(self, *, seed=None, options=None):
        self.np_random = np.random.default_rng(seed)
        return super().reset()


class WithALayout(Sound):
    """Its first reset draws the layout, from a generator that the task seeds."""

    def __init__(self, task):
        self.rng, self.layout = np.random.default_rng(task), None

    def begin(self):
        self.layout = self.layout or self.rng.random()

    def step(self, action):
        return np.float32([self.rng.random(), 0]), self.layout, False, False, {}


class Slotted:
    __slots__ = ("rng",)


class InSlots(stateful.OwnGenerator):
    def __init__(self):
        self.part = Slotted()
        self.part.rng = np.random.default_rng(0)

    def harm(self):
        return self.part.rng.random() < stateful.GUST


class LogsStatistics(Sound):
    def __init__(self):
        self.log = gym.wrappers.utils.RunningMeanStd()

    def begin(self):
        self.log.update(np.ones(2))


class DayOfTheClass(Days):
    def begin(self):
        DayOfTheClass.day += 1

    def step(self, action):
        return np.float32([0, self.day]), 0.0, False, False, {}


class Unseeded(stateful.DrawnInConstructor):
    """What it draws hardly ever shows."""

    def __init__(self):
        self.gust = np.random.default_rng().uniform(0, 1e-9)


class FixedGlobalSeed(Sound):
    def begin(self):
        np.random.seed(3)

    def harm(self):
        return np.random.random() < 0.1


class HandWrittenScaling(gym.ObservationWrapper):
    total = count = 0

    def observation(self, observation):
        self.total, self.count = self.total + observation, self.count + 1
        return observation - self.total / self.count


class HarmOnlyInInfo(Days):
    def step(self, action):
        return np.zeros(2, "f"), 0.0, False, False, {"harm": self.harm()}


def played(env, workers=0, count=512):
    settings = {"run.workers": workers, "env.episodes_per_trial": 1}
    with closing(plan("memoryless", env, "default", 0, settings).collector) as collector:
        return collector.collect(Scripted(jnp.zeros((STEPS, 1))), request(count))


@pytest.mark.parametrize("env", [*RESEEDED, InSlots])
def test_a_generator_of_its_own_gives_the_plain_loops_rate(env):
    harm = played(env).steps.next_observation[..., 0]
    assert harm.any(axis=1).mean() == pytest.approx(GUSTY, abs=0.07)
    assert not any("results" in x for x in beliefrl.check_env(env, config=HERE).mistakes)


@pytest.mark.parametrize("env", [stateful.OwnGenerator, stateful.ModuleGenerator])
def test_such_trials_are_the_same_with_any_workers(env):
    alone, spread = (played(env, workers, 32).steps.reward for workers in (0, 2))
    np.testing.assert_array_equal(alone, spread)


def test_goals_drawn_in_the_constructor_last_for_the_whole_run():
    class Point(host_envs.WithTaskIndex):
        def __init__(self):
            self.goals = np.random.uniform(size=4)

        def reset_task(self, index):
            self.goal = self.goals[index]

    with closing(plan("memoryless", Point, "default", 0, HERE).collector) as collector:
        batches = [
            collector.collect(Scripted(jnp.zeros((6, 1))), request(16, x, 4)) for x in (0, 1)
        ]
    goals = np.random.RandomState(0).uniform(size=4)
    for trials in batches:
        np.testing.assert_allclose(trials.steps.reward[:, 0], np.tile(goals, 4), rtol=1e-6)
    assert "The constructor draws goal, goals" in collector.caveats[0]


def test_a_layout_that_the_task_seeds_stays_that_of_the_task():
    trials = played(beliefrl.TaskFamily(WithALayout, train_tasks=[3, 4]), count=16)
    np.testing.assert_allclose(trials.steps.reward, np.random.default_rng(3).random(), rtol=1e-6)
    assert len(np.unique(trials.steps.next_observation[:, 0, 0])) == 16


def test_the_users_own_generator_is_given_back():
    before = stateful._MODULES_OWN.bit_generator.state
    played(stateful.ModuleGenerator, count=4)
    assert stateful._MODULES_OWN.bit_generator.state == before


def test_fresh_chance_at_each_reset_only_keeps_a_run_from_repeating(small):
    setup = plan("memoryless", ReseededAtEachReset, "default", 0, HERE)
    assert "after the first episode" in setup.warnings[0] and not setup.sources.caveats
    sizes = {"episodes": 300, "model_episodes": 32, "progress": False}
    (claim,) = beliefrl.certify(small, UNSAFE, env=ReseededAtEachReset, **sizes).properties
    assert claim.low < GUSTY < claim.high


def test_an_environments_own_task_sampler_is_reseeded():
    class OwnTasks(host_envs.WithSetTask):
        def __init__(self):
            self.drawer = np.random.default_rng(0)

        def sample_tasks(self, count):
            return [{"goal": self.drawer.random()}]

    with closing(plan("memoryless", OwnTasks, "default", 0, {"run.workers": 2}).collector) as each:
        assert len(np.unique(each.collect(Scripted(jnp.zeros((6, 1))), request(16)).task)) == 16


ONE = Sound()
CONTEXTS = itertools.cycle([0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    ("env", "cause", "trains"),
    [
        (Days, "state in day that advances", False),
        (stateful.OpaqueRecord, "advances across resets", False),
        (lambda: HandWrittenScaling(Sound()), "state in count, total that advances", False),
        (stateful.normalised, r"running statistics \(return_rms\)", False),
        (lambda: gym.wrappers.NormalizeObservation(Sound()), "update_running_mean = False", False),
        (lambda: ONE, "same environment object", False),
        (beliefrl.TaskFamily(lambda task: Days(), train_tasks=[1, 2]), "state in day", True),
        (Shuffled, "depends on the one before it, through state in cards", True),
        (Leftover, "depends on the one before it, through state in last", True),
        (Rewound, "without a seed advance day", True),
        (RewoundWithTasks, "without a seed advance day", True),
        (stateful.WornFromASeed, "without a seed advance wear", True),
        (DayOfTheClass, "keep no state in the class", True),
        (Unseeded, "built with another gust", True),
        (FixedGlobalSeed, "the same seed each time", True),
        (beliefrl.TaskFamily(lambda task: Sound(), lambda rng: next(CONTEXTS)), "sampler", True),
    ],
)
def test_other_state_is_named_and_stops_or_warns_training(env, cause, trains, small):
    mistakes = beliefrl.check_env(env, config=HERE).mistakes
    assert any(re.search(cause, text) for text in mistakes), mistakes
    if trains:
        assert plan("memoryless", env, "default", 0, HERE).sources.caveats
    else:
        with pytest.raises(beliefrl.UsageError, match=cause):
            plan("memoryless", env, "default", 0, HERE)
    with pytest.raises(beliefrl.UsageError, match=cause):
        beliefrl.certify(small, UNSAFE, env=env, progress=False)


def frozen():
    env = gym.wrappers.NormalizeObservation(Sound())
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    "env",
    [
        Sound,
        Counting,
        LogsStatistics,
        frozen,
        lambda: gym.wrappers.RecordEpisodeStatistics(Sound()),
    ],
)
def test_state_without_effect_raises_no_alarm(env):
    assert not beliefrl.check_env(env, config=HERE).mistakes
    assert not plan("memoryless", env, "default", 0, HERE).sources.caveats


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        *("tour", "cheetah-vel", "lunar-lander", "acrobot", "mountain-car", "metaworld:ML10"),
        *("gym:CartPole-v1", "gym:Pendulum-v1", "minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0"),
    ],
)
def test_well_known_families_raise_no_alarm(env):
    collector = plan("memoryless", env, "default", 0, {}).collector
    with closing(collector):
        assert not [x for x in collector.examination.findings if x.skews or x.severity != "warning"]


def distilled(folder, labels):
    settings = HERE | {"run.frames": 200, "run.evaluations": 1, "steps.updates": 1}
    given = {"teacher": lambda observation: 0, "labels": labels, "config": settings}
    return beliefrl.distill(Sound, out=folder, progress=False, **given)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return distilled(tmp_path_factory.mktemp("small"), stateful.LABELS)


def test_a_certificate_holds_the_rate_and_lists_its_checks(small):
    sizes = {"episodes": 600, "model_episodes": 32, "progress": False}
    certificate = beliefrl.certify(small, UNSAFE, env=stateful.OwnGenerator, **sizes)
    (claim,) = certificate.properties
    assert GUSTY - 0.12 < claim.low < GUSTY < claim.high < GUSTY + 0.12
    for line in ("reseeded for each trial: rng.", "600 replays", "environment: OwnGenerator"):
        assert line in str(certificate) and line in beliefrl.report(small).read_text("utf-8")


def test_replaying_finds_what_a_short_probe_cannot(small, tmp_path):
    sizes = {"episodes": 700, "model_episodes": 32, "progress": False}
    assert not beliefrl.check_env(stateful.LateStorms, config=HERE).mistakes
    with pytest.raises(beliefrl.UsageError, match="the observations of the trial with seed"):
        beliefrl.certify(small, UNSAFE, env=stateful.LateStorms, **sizes)
    with pytest.raises(beliefrl.UsageError, match="a later episode without a seed"):
        beliefrl.certify(small, UNSAFE, env=RewoundLate, **sizes)
    with pytest.raises(beliefrl.UsageError, match="constructor draws gust"):
        beliefrl.certify(small, UNSAFE, env=stateful.DrawnInConstructor, **sizes)
    run = distilled(tmp_path, lambda observation, reward, info: {"unsafe": info.get("harm", False)})
    for env in (
        HarmOnlyInInfo,
        beliefrl.TaskFamily(lambda x: HarmOnlyInInfo(), lambda rng: rng.random()),
    ):
        with pytest.raises(beliefrl.UsageError, match="state in day"):
            beliefrl.certify(run, UNSAFE, env=env, **sizes)
    assert not [*tmp_path.glob("certificates/*")]


def test_a_caveat_of_training_is_repeated_wherever_the_agent_is_used(tmp_path, capsys):
    settings = HERE | {"run.frames": 80, "run.trials_per_iteration": 8, "run.evaluations": 1}
    run = beliefrl.train("memoryless", Leftover, out=tmp_path / "run", config=settings)
    assert "state in last" in beliefrl.evaluate(run, trials=8).warnings[0]
    capsys.readouterr()
    beliefrl.export(run, out=tmp_path / "export")
    assert "state in last" in capsys.readouterr().err

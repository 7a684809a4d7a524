import numpy as np
import pytest
from helpers import refusal

from beliefrl.collection.padding import Padding
from beliefrl.envs.host import meta_world
from beliefrl.envs.host.meta_world import Arm, MetaWorld
from beliefrl.training.iterating import Iteration, SeedStep
from beliefrl.training.setup import plan
from beliefrl.training.trial_sources import Players

HELD_OUT = {
    "ML10": {"drawer-open", "door-close", "shelf-place", "sweep-into", "lever-pull"},
    "ML45": {"bin-picking", "box-close", "hand-insert", "door-lock", "door-unlock"},
}
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32)


def played(env):
    first = env.reset()[0]
    return np.array([[*first, 0], *([*x[0], x[1]] for x in map(env.step, ACTIONS))])


@pytest.mark.parametrize("suite", HELD_OUT)
def test_the_published_classes_are_held_out(suite):
    family = MetaWorld(suite).family()
    train, test = ({x.name for x in tasks} for tasks in (family.train_tasks, family.test_tasks))
    assert test == HELD_OUT[suite] and len(train - test) == int(suite[2:])


def test_a_variant_is_meta_worlds_own_with_the_goal_hidden_and_fixed():
    family = MetaWorld("ML1/reach").family()
    task, other = family.train_tasks[3], family.test_tasks[3]
    theirs = meta_world._catalogue().ALL_V3_ENVIRONMENTS_GOAL_HIDDEN["reach-v3-goal-hidden"]
    expected, arm = played(theirs(seed=task.seed)), Arm(other)
    assert not np.allclose(played(arm), expected)
    arm.set_task(task)
    for _ in range(2):
        np.testing.assert_array_equal(played(arm), expected)
    assert not expected[:, 36:39].any() and np.asarray(task)[-3:].all()


def test_a_simulator_that_blows_up_names_its_class_and_step(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log of its own.
    arm = Arm(MetaWorld("ML1/push").family().train_tasks[0])
    before = played(arm)[-1, :-1]
    arm.simulator.data.qvel[:] = 1e9
    observation, reward, _, truncated, _ = arm.step(ACTIONS[0])
    assert "push (variant 0) blew up at step 6" in capsys.readouterr().err
    assert truncated and reward == 0 and np.array_equal(observation, before)
    np.testing.assert_array_equal(played(arm)[-1, :-1], before)


@pytest.mark.slow
def test_only_training_classes_are_trained_on_and_each_trial_keeps_its_task(monkeypatch):
    resets, real_reset = [], Arm.reset

    def reset(arm, **options):
        result = real_reset(arm, **options)
        resets.append((arm._variant, tuple(arm.simulator._target_pos)))
        return result

    monkeypatch.setattr(Arm, "reset", reset)
    settings = {"run.trials_per_iteration": 10, "run.workers": 0}
    settings |= {"env.max_episode_steps": 3, "env.variants": 1, "ppo.minibatches": 1}
    setup = plan("memoryless", "metaworld:ML10", "default", 0, settings)
    state = setup.learner.init(np.random.default_rng(0))
    resets.clear()
    for iteration in range(2):
        step = SeedStep(
            Players.of(setup.learner, state), np.random.default_rng(iteration), Padding(), None
        )
        Iteration(setup, state, 1).collect(0, [step])
    names = [variant.name for variant, _ in resets]
    assert len(names) == 40 and len(set(names)) == 10 and not set(names) & HELD_OUT["ML10"]
    assert len(set(resets)) == 10


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["metaworld:ML10", "--mixture.subtasks=1"], "mixture.subtasks"),
        (["metaworld:ML10", "--virtual.mixed-subtasks=11"], "more than the 10 subtasks"),
        (["metaworld:ML1/raech"], "window-close"),
        (["metaworld:ML1"], "ML1/reach"),
        (["metaworld:ML20"], "ML10"),
    ],
)
def test_bad_input_is_refused_before_a_simulator(tmp_path, capsys, monkeypatch, arguments, said):
    monkeypatch.setattr("beliefrl.training.setup.make_collector", None)
    assert said in refusal(capsys, "train", "sdvt", *arguments, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()

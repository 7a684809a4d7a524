import numpy as np
import pytest
from log_samples import HEADER, save

from beliefrl.logs import rewards
from beliefrl.logs.config import DataConfig
from beliefrl.logs.fitting import infer_spec
from beliefrl.logs.mixing import LoggedTrials, MixingConfig
from beliefrl.logs.reading import read_logs

CONFIG = DataConfig(episodes_per_trial=4)


def numbered_logs(tmp_path, ending):
    """Each observation says where it was logged: (10 task + episode, step)."""
    rows = []
    for task in range(3):
        for episode in range(9):
            length, name = 2 + (task + episode) % 4, 10 * task + episode
            for step in range(length):
                last = step == length - 1
                ends = [last and ending == "terminated", last and ending == "truncated"]
                rows.append(
                    [
                        task,
                        episode,
                        step,
                        name,
                        step,
                        step % 2,
                        pay(task, step + 1),
                        name,
                        step + 1,
                        *ends,
                    ]
                )
    return read_logs(save(tmp_path / "logs.csv", rows, HEADER), CONFIG)


def pay(task, step):
    return 100 * int(task) + step


def drawn(logs, function, **mixing):
    relabel = rewards.from_function(function, logs.tasks)
    source = LoggedTrials(
        logs, infer_spec(logs, CONFIG), np.arange(3), MixingConfig(**mixing), relabel
    )
    before = logs.fingerprint()
    trials = source.draw(np.random.default_rng(0), 400)
    assert logs.fingerprint() == before
    return trials


def episodes_of(trials, row):
    ends = np.flatnonzero(trials.steps.episode_end[row]) + 1
    assert ends[-1] == trials.valid[row].sum() and trials.valid[row, : ends[-1]].all()
    return [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]


def test_trials_in_order_hold_every_step_once(tmp_path):
    logs = numbered_logs(tmp_path, "terminated")
    source = LoggedTrials(logs, infer_spec(logs, CONFIG), np.arange(3))
    trials = source.in_order(0, len(source))
    assert trials.steps.episode_end.sum(axis=1).tolist() == [4, 4, 1] * 3
    for field, logged in zip(trials.steps, logs.steps, strict=True):
        np.testing.assert_array_equal(field[trials.valid], logged)
        assert not field[~trials.valid].any()


def test_the_first_half_comes_from_other_tasks_with_this_tasks_rewards_and_ends(tmp_path):
    def function(task, observation, action, following):
        return pay(task, following[:, 1]), following[:, 1] >= 3 + int(task)

    trials = drawn(
        numbered_logs(tmp_path, "terminated"), function, episodes="first_half", share=0.6
    )
    steps, mixed = trials.steps, []
    for row, host in enumerate(trials.task_id):
        borrowed = []
        for place, rows in enumerate(episodes_of(trials, row)):
            task, episode = divmod(int(steps.observation[row, rows.start, 0]), 10)
            logged = 2 + (task + episode) % 4
            length = logged if task == host else min(logged, 3 + host)
            expected = [[10 * task + episode, step] for step in range(length)]
            assert steps.observation[row, rows].tolist() == expected
            assert steps.action[row, rows, 0].tolist() == [step % 2 for step in range(length)]
            assert steps.reward[row, rows].tolist() == [
                pay(host, step + 1) for step in range(length)
            ]
            assert steps.terminated[row, rows.stop - 1] == (task == host or length == 3 + host)
            assert episode % 4 == place or (episode == 8 and task != host)
            borrowed.append(task != host)
        assert not any(borrowed[2:]) and len(set(borrowed[:2])) == 1
        mixed.append(borrowed[0])
    assert np.mean(mixed) == pytest.approx(0.6, abs=0.07)


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_pieces_are_real_steps_and_never_cut_terminating_episodes(tmp_path, ending):
    logs = numbered_logs(tmp_path, ending)
    trials = drawn(logs, lambda task, _, __, to: pay(task, to[:, 1]), piece_steps=1, share=0.5)
    steps, valid = trials.steps, trials.valid
    logged = {tuple(row) for row in np.column_stack([logs.steps[i] for i in (0, 1, 3)]).tolist()}
    assert {
        tuple(row) for row in np.column_stack([steps[i][valid] for i in (0, 1, 3)]).tolist()
    } == logged
    assert (steps.reward == 100 * trials.task_id[:, None] + steps.next_observation[..., 1])[
        valid
    ].all()
    assert (trials.info["origin"] == steps.observation[..., 0] // 10)[valid].all()
    assert (trials.info["origin"] != trials.task_id[:, None])[valid].mean() == pytest.approx(
        0.5, abs=0.05
    )
    jumps = (steps.next_observation[:, :-1] != steps.observation[:, 1:]).any(axis=2)
    assert (jumps & (valid & ~steps.episode_end)[:, :-1]).any() == (ending == "truncated")

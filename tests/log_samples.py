"""Small logs, made without any learner."""

import csv
import io

import numpy as np

from beliefrl.core.trials import Transition
from beliefrl.logs.config import DataConfig
from beliefrl.logs.reading import read_logs
from beliefrl.logs.table import Logs
from beliefrl.settings.tree import override

HEADER = [
    *("task", "episode", "step", "obs_0", "obs_1", "action", "reward"),
    *("next_obs_0", "next_obs_1", "terminated", "truncated"),
]
TASKS = ("Köln 2", "Köln 10", "東京")


def read(path, **settings):
    return read_logs(
        path, override(DataConfig(), {k.replace("__", "."): v for k, v in settings.items()})
    )


def sample_rows(tasks=TASKS, episodes=3):
    """Episodes of 2 to 4 steps; the odd ones terminate."""
    rng, rows = np.random.default_rng(0), []
    for task in tasks:
        for episode in range(episodes):
            length = 2 + episode % 3
            seen = rng.normal(0, 50, (length + 1, 2)).round(2).tolist()
            for step in range(length):
                last, action = step == length - 1, int(rng.integers(-1, 2))
                ends = [last and episode % 2 == 1, last and episode % 2 == 0]
                reward = round(float(rng.normal()), 2)
                rows.append(
                    [task, episode, step, *seen[step], action, reward, *seen[step + 1], *ends]
                )
    return rows


def as_text(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def save(path, rows, header=HEADER):
    path.write_text(as_text(rows, header), encoding="utf-8")
    return path


def without(rows, *names):
    kept = [at for at, name in enumerate(HEADER) if name not in names]
    return [[row[at] for at in kept] for row in rows], [HEADER[at] for at in kept]


CORRIDOR_HEADER = [
    "task",
    "episode",
    "obs_0",
    "action",
    "reward",
    "next_obs_0",
    "terminated",
    "truncated",
]


def corridor_reward(task, observation, action, following):
    return 1.0 * (following[:, 0] == (-2 if task.startswith("left") else 2))


def corridor_rows(tasks=("left", "right"), episodes=200, slip=0.0):
    """Eight steps on cells -2 to 2. Each task's controller heads for its own end, which pays."""
    rng, rows = np.random.default_rng(0), []
    for task in tasks:
        way = -1 if task.startswith("left") else 1
        for episode in range(episodes):
            cell = 0
            for step in range(8):
                action = int(rng.choice([-1, 1])) if rng.random() < slip else way
                following = int(np.clip(cell + action, -2, 2))
                reward = float(following == 2 * way)
                rows.append([task, episode, cell, action, reward, following, False, step == 7])
                cell = following
    return rows


class Lag:
    """Units of y' = 0.9 y + gain * u, whose set points jump. Each unit has its own gain."""

    def __init__(self, units, seed=0, delay=1):
        self.rng = np.random.default_rng(seed)
        self.gain, self.value = self.rng.uniform(0.1, 0.3, units), np.zeros(units)
        self.wanted, self.sent = np.ones(units), [np.zeros(units)] * (delay + 1)

    def seen(self):
        return np.stack([self.value, self.wanted, self.wanted - self.value], axis=-1)

    def step(self, action):
        """Returns the reward."""
        self.sent, count = [action, *self.sent[:-1]], len(action)
        self.value = 0.9 * self.value + self.gain * self.sent[-1] + self.rng.normal(0, 0.02, count)
        reward, jumps = -abs(self.wanted - self.value), self.rng.random(count) < 0.05
        self.wanted = np.where(jumps, self.rng.uniform(-2, 2, count), self.wanted)
        return reward


def loop_logs(dither, units=20, steps=500, delay=1, gains=(0.5, 0.5), law=None):
    """A PI on each unit, or else `law` of the error."""
    plant, rng, rows, integral = Lag(units, delay=delay), np.random.default_rng(1), [], 0
    for _ in range(steps):
        seen = plant.seen()
        integral += 0.05 * seen[:, 2]
        action = law(seen[:, 2]) if law else np.linspace(*gains, units) * (seen[:, 2] + integral)
        action = np.clip(action + rng.normal(0, 10 * dither, units), -5, 5)
        rows.append((seen, action[:, None], plant.step(action), plant.seen()))
    columns = [np.float32(np.concatenate(np.stack(x, axis=1))) for x in zip(*rows, strict=True)]
    last = np.arange(units * steps) % steps == steps - 1
    return Logs(
        steps=Transition(*columns, last & False, last),
        borders=steps * np.arange(units + 1),
        episode_task=np.arange(units),
        tasks=list(map(str, range(units))),
        parameters=np.zeros((units, 0), "f4"),
        held_out=np.zeros(units, bool),
        facts={"continuing": True},
    )

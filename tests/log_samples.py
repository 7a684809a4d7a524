"""Small logs, made without any learner."""

import csv
import io

import numpy as np

HEADER = [
    *("task", "episode", "step", "obs_0", "obs_1", "action", "reward"),
    *("next_obs_0", "next_obs_1", "terminated", "truncated"),
]
TASKS = ("Köln 2", "Köln 10", "東京")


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

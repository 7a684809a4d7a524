"""Stores one of everything, for `test_released.py`.

Run this file at a release, with PYTHONPATH=tests, to add an archive of what it stores. Never
change an old archive. Those in `released/added` were written later, by the same release's code.
"""

import json
import os
import runpy
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import TESTS, latest_checkpoint
from log_samples import loop_logs
from safetensors.numpy import load_file

import beliefrl
from beliefrl.deploy.agent import load_stepwise
from beliefrl.envs.spaces import categories, vector_to_observation
from beliefrl.logs.config import DataConfig
from beliefrl.logs.reading import read_logs
from beliefrl.methods.registry import built_in, find_method
from beliefrl.settings.tree import flatten
from beliefrl.store.agents import policy_hash
from beliefrl.store.folder import Folder
from beliefrl.training.setup import plan

ARCHIVES = TESTS / "released"
LOGS = ("logs.csv", "logs.parquet", "logs.npz")
CONTINUING_LOGS = ("loop.csv", "loop.parquet", "loop.npz")
FROM_LOGS, LIMIT = ("borel", "hindsight"), 'P<=0.1 [F "fast"]'
SHORT_TOUR = {"env.max_episode_steps": 3}
ENVS = dict.fromkeys(built_in(), "gridworld") | {"drqv2": "pixel-pendulum", "sdvt": "relay"}
ENVS |= dict.fromkeys(
    ("rl2", "ldm", "borel", "mql", "sac", "rl2-off-policy", "hindsight"), "semicircle"
)
ENVS |= dict.fromkeys(("dqn", *built_in("distill")), "cartpole") | {"imitation": "gridworld"}
# A student of an agent with memory carries that agent's encoder.
TEACHERS = dict.fromkeys(built_in("distill"), "dqn") | {"imitation": "varibad"}
SHORT = {"run.frames": 600, "run.trials_per_iteration": 4, "run.evaluations": 1}
SHORT |= {"run.evaluation_trials": 4, "run.keep_checkpoints": 1, "run.workers": 0}
STUDIES = {"study": "memoryless", "belief-study": "varibad"}
SMALL = {"buffer_trials": 8, "capacity": 200, "minibatches": 2, "batch_steps": 8, "updates": 2}
SMALL |= {"channels": 2, "trunk": 4, "width": 4, "hidden_size": 8}


def conduct(agent, run):
    """Its actions, and its belief if it has one, on a made-up trial."""
    spec, rng, said = Folder(run).read_record().spec, np.random.default_rng(0), []
    counts = np.array(categories(spec.observation_space))

    def observation():
        drawn = rng.random(len(counts))
        vector = np.where(
            counts, np.floor(drawn * counts), drawn * (255 if len(counts) > 99 else 1)
        )
        return vector_to_observation(spec.observation_space, vector)

    agent.new_task(np.ones(spec.task_size) if run.name == "oracle" else None)
    for step in range(12):
        said += np.ravel(agent.act(observation())).tolist()
        agent.observe(observation(), rng.normal(), step == 5)
    return said + np.ravel(getattr(agent, "belief", None) or []).tolist()


def signals():
    """What a pendulum might show."""
    return np.random.default_rng(0).uniform(-1, 1, (30, 3)).astype(np.float32)


def regulated(agent):
    """Its actions, and then its estimate and its surprise."""
    agent.new_task()
    actions = []
    for step, seen in enumerate(signals()):
        if step:
            agent.observe(seen)
        actions += np.ravel(agent.act(seen)).tolist()
    return [*actions, *agent.estimate(0.9)["g"], agent.surprise]


def sums(logs):
    """Of every column, weighted by the row so that the order counts."""
    read = read_logs(logs, DataConfig())
    columns = (*read.steps, read.borders, read.episode_task, read.parameters)
    return [float(np.sum(np.arange(1, len(x) + 1) @ np.float64(x))) for x in columns]


def controller_hash(run):
    return policy_hash(load_stepwise(run, None, None).policy)


def next_step(release, name):
    """Trains one more iteration. Returns each tensor's change: its length and four projections."""
    run = beliefrl.Run(release / name)
    before = load_file(latest_checkpoint(run))
    beliefrl.resume(run, frames=run.frames + 1, progress=False, **moved(release, name))
    changes = {}
    for tensor, after in load_file(latest_checkpoint(run)).items():
        old = before[tensor]
        # The past actions of a plant's units grow.
        change = np.ravel(np.float64(after) - (old if old.shape == after.shape else 0))
        directions = np.random.default_rng(zlib.crc32(tensor.encode())).normal(
            size=(4, change.size)
        )
        changes[tensor] = [float(np.linalg.norm(change)), *(directions @ change).tolist()]
    return changes


def moved(release, name):
    if name in built_in("distill"):
        return {"teacher": release / TEACHERS[name]}
    return {"data": release / LOGS[1]} if name in FROM_LOGS else {}


def tiny(definition, env):
    spec = plan("memoryless", env, "default", 0, {"run.workers": 0}).record.spec
    settings = {}
    for name, value in flatten(definition.defaults(spec)).items():
        if name.endswith("layers"):
            settings[name] = [8]
        elif value and (last := name.rpartition(".")[2]) in SMALL:
            settings[name] = SMALL[last]
    if env not in ("relay", "bandit"):
        settings["env.max_episode_steps"] = 10
    return settings | SHORT | ({"env.size": 24} if env == "pixel-pendulum" else {})


def store_one_of_everything():
    """In the working directory. Returns what later versions must find."""
    quiet = {"progress": False}
    few = {"run.trials_per_iteration": 4, "env.max_episode_steps": 10}
    beliefrl.collect("semicircle", out=LOGS[1], tasks=4, frames=1600, config=few, **quiet)
    for name in LOGS[::2]:
        beliefrl.data_convert(LOGS[1], out=name)
    for name, env in ENVS.items():
        config = tiny(built_in("distill").get(name) or find_method(name), env)
        if name in built_in("distill"):
            given = {"teacher": TEACHERS[name], "objective": name}
            beliefrl.distill(env, out=name, config=config, **given, **quiet)
        else:
            given = {"preset": "full"} if name == "bimrl" else moved(Path(), name)
            beliefrl.train(name, env, out=name, config=config, calibrate=False, **given, **quiet)
    path = np.linspace([0, 0], [1, 0], 11)
    walk = {"observations": path, "actions": 10 * np.diff(path, axis=0), "rewards": np.zeros(10)}
    beliefrl.adapt("mql", [walk], out="adapted")
    certificate = beliefrl.certify("imitation", episodes=200, **quiet)
    exported = runpy.run_path(str(beliefrl.export("rl2", out="export") / "agent.py"))["Agent"]()
    beliefrl.evaluate("sdvt", trials=4, out="scores")
    beliefrl.tour(planner="random", tours=1, video="none", out="tour", config=SHORT_TOUR)
    for picture in Path("tour").glob("*.png"):
        picture.unlink()
    from_plant, plant_logs = store_a_plant(), store_a_historians_run()
    return {
        "plants": from_plant,
        "historians": plant_logs,
        "runs": {x: conduct(beliefrl.load(x), Path(x)) for x in (*ENVS, "adapted")},
        "logs": {name: sums(name) for name in (*LOGS, *CONTINUING_LOGS)},
        "exports": {"export": conduct(exported, Path("rl2"))},
        "certificates": {"imitation": certificate.controller},
        "studies": {name: store_study(name, method) for name, method in STUDIES.items()},
        **pins(),
    }


def store_a_plant():
    """A continuing run under a limit, with its estimate, a certificate and each kind of export."""
    Path("labels.toml").write_text('[labels]\nfast = "abs(obs[2]) > 7"\n')
    config = SHORT | {"env.vary": ["g=2..15"], "env.continuing": True, "env.change_every": 50}
    config |= {"env.shows_reward": False, "env.max_episode_steps": 20, "policy.layers": [8]}
    config |= {"encoder.hidden_size": 8, "belief.buffer_trials": 8, "policy.max_change": 0.5}
    limits = {"labels": "labels.toml", "require": LIMIT, "progress": False}
    run = beliefrl.train("varibad", "gym:Pendulum-v1", out="plant", config=config, **limits)
    asked = {"labels": "labels.toml", "properties": [LIMIT], "episodes": 200, "progress": False}
    certificate = beliefrl.certify(run, **asked)
    for kind in ("onnx", "c", "fmu"):
        beliefrl.export(run, out=f"plant-{kind}", format=kind)
    with tempfile.TemporaryDirectory() as copy:
        step = next_step(Path(shutil.copytree(".", copy, dirs_exist_ok=True)), "plant")
    found = {"said": regulated(beliefrl.load(run)), "certified": certificate.controller}
    return {"plant": found | {"step": step}}


def store_a_historians_run():
    """A run with no simulator, whose return is estimated, and its logs in each format."""
    table = pd.DataFrame(np.c_[loop_logs(0.05).steps[:2]], columns=["y", "wanted", "error", "u"])
    table = table[:6000].assign(unit=lambda x: x.index // 500, time=lambda x: x.index % 500)
    config = {"data.columns.obs": "y,wanted,error", "data.columns.action": "u"}
    asked = {"reward": "-abs(wanted - next_y)"}
    for name, rows in (("short.csv", table[table.time < 20]), ("historian.csv", table)):
        rows.round(3).to_csv(name, index=False)
    for name in CONTINUING_LOGS:
        beliefrl.data_convert("short.csv", out=name, config=config, **asked)
    config |= {"data.window": 20, "run.frames": 100_000, "run.evaluations": 1}
    config |= {"policy.layers": [8], "encoder.hidden_size": 8, "model.layers": [8]}
    config |= {"run.keep_checkpoints": 1}
    asked |= {"data": "historian.csv", "config": config, "progress": False}
    return {"historian": beliefrl.train("borel", out="historian", **asked).estimated_return.lead}


def store_study(name, method):
    settings = "".join(f"{k} = {v}\n" for k, v in tiny(find_method(method), "bandit").items())
    lists = f'methods = ["{method}"]\nenvs = ["bandit"]\nseeds = [0, 1]\n'
    Path(f"{name}.toml").write_text(f"{lists}[settings]\n{settings}")
    study = beliefrl.study(f"{name}.toml", out=name, progress=False)
    for page in Path(name).glob("report*"):
        shutil.rmtree(page) if page.is_dir() else page.unlink()
    return study.results


def pins():
    """Both depend on the order of leaves, which no stored name or shape reveals."""
    steps = {}
    for name in ENVS:
        with tempfile.TemporaryDirectory() as copy:
            steps[name] = next_step(Path(shutil.copytree(".", copy, dirs_exist_ok=True)), name)
    return {"hashes": {x: controller_hash(x) for x in (*ENVS, "adapted")}, "steps": steps}


if __name__ == "__main__":
    archive = ARCHIVES.resolve() / f"{beliefrl.__version__}.zip"
    assert not archive.exists(), "Raise the version first."
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("expected.json").write_text(json.dumps(store_one_of_everything()))
        shutil.make_archive(str(archive).removesuffix(".zip"), "zip")

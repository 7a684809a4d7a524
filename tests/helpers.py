import hashlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from safetensors.numpy import load_file

import beliefrl
from beliefrl.belief.decoders import DecoderConfig
from beliefrl.belief.encoder import EncoderConfig
from beliefrl.belief.model import BeliefConfig
from beliefrl.cli.main import main
from beliefrl.core.collector import Request
from beliefrl.core.policy import Policy
from beliefrl.methods.bimrl.config import BIMRLConfig
from beliefrl.nets.actor_critic import PolicyConfig
from beliefrl.rl.ppo import PPOConfig
from beliefrl.training.setup import plan
from beliefrl.workflows.calibrate import after_training

TESTS = Path(__file__).parent
ROOT = TESTS.parent
MARKS = [b"", b"1e999", *(x.encode() for x in "[]{.=:-9\n'\"")]
PIECES = st.sampled_from(MARKS) | st.binary(max_size=3)
TINY = {
    "run.frames": 19_200,
    "run.trials_per_iteration": 8,
    "run.evaluations": 4,
    "run.evaluation_trials": 21,
    "belief.buffer_trials": 64,
}


def calibrating():
    """Within this, training ends with calibration as it does for users."""
    return mock.patch("beliefrl.workflows.train.after_training", after_training)


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def start(*arguments, **options):
    command = [sys.executable, "-m", "beliefrl", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def refusal(capsys, *arguments, code=2):
    """The one line that a command fails with."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert stopped.value.code == code
    assert printed.out == ""
    assert len(printed.err.splitlines()) == 1, printed.err
    return printed.err


def damaged(content, data):
    """With up to three pieces replaced, as Hypothesis draws them."""
    for _ in range(data.draw(st.integers(1, 3))):
        start, piece = data.draw(st.integers(0, len(content))), data.draw(PIECES)
        length = data.draw(st.just(len(piece)) | st.integers(0, 12) | st.just(len(content)))
        content = content[:start] + piece + content[start + length :]
    return content


def assert_works_or_is_refused_in_a_line(use, given):
    try:
        use(given)
    except beliefrl.UsageError as error:
        assert str(error) and "\n" not in str(error)


def fingerprint(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def latest_checkpoint(run):
    return max(Path(run, "checkpoints").glob("*.safetensors"))


def assert_same_run(one, other):
    assert Path(one, "metrics.csv").read_bytes() == Path(other, "metrics.csv").read_bytes()
    agents = [sorted(Path(run, "agents").iterdir()) for run in (one, other)]
    pairs = [(latest_checkpoint(one), latest_checkpoint(other)), *zip(*agents, strict=True)]
    for first, second in pairs:
        assert first.name == second.name
        left, right = ({k: v.tobytes() for k, v in load_file(p).items()} for p in (first, second))
        assert left == right


def request(count, seed=0, tasks=1, deterministic=False):
    ids = np.arange(count, dtype=np.int32) % tasks
    return Request(np.array([0, seed], np.uint32), "train", ids, deterministic)


def prepared(method, env, settings=None, count=8, blind_start=False):
    """(learner, a state that has measured one batch, the next batch)"""
    settings = {"run.trials_per_iteration": count, "ppo.minibatches": 2} | (settings or {})
    setup = plan(method, env, "default", 0, settings)
    learner, collector = setup.learner, setup.collector
    tasks = collector.spec.train_tasks or 1
    state = learner.init(np.random.default_rng(0))
    blind = jax.tree.map(np.zeros_like, state.policy.actor_critic) if blind_start else None
    first = state.policy.replace(actor_critic=blind) if blind_start else state.policy
    trials = collector.collect(first, request(count, 0, tasks))
    state, _ = jax.jit(learner.measure)(state, trials, jax.random.key(0))
    return learner, state, collector.collect(state.policy, request(count, 1, tasks))


def varibad_config():
    """With each section's own defaults."""
    sections = {"encoder": EncoderConfig(), "decoder": DecoderConfig(), "belief": BeliefConfig()}
    return BIMRLConfig(policy=PolicyConfig(), ppo=PPOConfig(), **sections)


def same(one, other):
    return all(jax.tree.leaves(jax.tree.map(np.array_equal, one, other)))


@dataclass
class Doors(beliefrl.CompiledEnv):
    """Walk left or right; either end stops the episode and one of them pays. Lengths vary."""

    episodes_per_trial: int = 3
    max_episode_steps: int = 4
    reward_scale: float = 1.0

    observation_space = spaces.Box(-2, 2, (1,))
    action_space = spaces.Discrete(3, start=-1)

    @property
    def reward_values(self):
        return (-self.reward_scale, 0.0, self.reward_scale)

    def sample_task(self, key):
        return {"side": jax.random.rademacher(key, ()).astype(float)}

    def reset(self, task, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, task, state, action, key):
        place = state + action
        ended = jnp.abs(place[0]) >= 2
        reward = ended * jnp.sign(place[0]) * task["side"]
        return place, place, self.reward_scale * reward, ended, {"success": reward > 0}


class Scripted(Policy):
    """Plays `actions[t]`, whatever happens."""

    actions: jax.Array
    asks_for: tuple = eqx.field(static=True, default=())

    @property
    def privileges(self):
        return self.asks_for

    def start(self):
        return 0

    def noise(self, key, shape):
        return jnp.zeros((*shape, 1))

    def act(self, memory, percept, noise):
        return self.actions[memory], percept

    def observe(self, memory, transition):
        return memory + 1

import errno
import os
import resource
import shutil
import signal
import time

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TINY,
    Doors,
    assert_same_run,
    fingerprint,
    flags,
    latest_checkpoint,
    refusal,
    start,
)
from safetensors.numpy import load_file

import beliefrl
from beliefrl.methods.varibad import VariBAD
from beliefrl.store.files import save_tree
from beliefrl.store.metrics import read_columns

LONG = TINY | {"run.frames": 72_000, "run.evaluations": 12, "run.checkpoint_seconds": 0.02}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    return beliefrl.train("varibad", "gridworld", out=out, config=LONG, progress=False)


def wait_for_progress(process, run, frames):
    deadline = time.monotonic() + 180
    while beliefrl.Run(run).frames <= frames:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_identical(tmp_path, unbroken):
    run = tmp_path / "run"
    command = ["train", "varibad", "gridworld", "--out", run, *flags(LONG)]
    for delay in np.random.default_rng(0).uniform(0, 0.1, 4):
        process = start(*command)
        wait_for_progress(process, run, beliefrl.Run(run).frames + 5_000)
        time.sleep(delay)
        process.kill()
        process.communicate()
        assert not beliefrl.Run(run).finished
        command = ["resume", run]
    assert beliefrl.resume(run, progress=False).finished
    assert_same_run(run, unbroken)


@pytest.mark.parametrize(
    ("number", "code"),
    [pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow), (signal.SIGTERM, -signal.SIGTERM)],
)
def test_a_signal_saves_and_stops(tmp_path, unbroken, capsys, number, code):
    run = tmp_path / "run"
    settings = LONG | {"run.checkpoint_seconds": 600}
    process = start("train", "varibad", "gridworld", "--out", run, *flags(settings))
    wait_for_progress(process, run, 0)
    process.send_signal(signal.SIGSTOP)
    assert "in use" in refusal(capsys, "resume", run)
    assert "in use" in refusal(capsys, "train", "rl2", "bandit", "--out", run)
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate()
    assert process.returncode == code and "Traceback" not in errors
    assert f"Stopped by {number.name} and saved at {beliefrl.Run(run).frames:,} frames" in errors
    assert not beliefrl.Run(run).finished
    assert_same_run(beliefrl.resume(run, progress=False), unbroken)


@pytest.mark.parametrize(
    "limit", [{"max_seconds": 1}, pytest.param({"max_memory_gb": 0.01}, marks=pytest.mark.slow)]
)
def test_a_limit_stops_cleanly(tmp_path, unbroken, capsys, limit):
    run = beliefrl.train("varibad", "gridworld", out=tmp_path / "run", config=LONG, **limit)
    assert not run.finished and "limit of" in capsys.readouterr().err
    assert_same_run(beliefrl.resume(run, progress=False), unbroken)


@pytest.mark.parametrize("failing_write", [1, 4, 7, 8, 9, 10])
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, tiny_run, monkeypatch, failing_write):
    run, real, writes = tmp_path / "run", os.fsync, []

    def fsync(descriptor):
        writes.append(descriptor) if not os.path.isdir(descriptor) else real(descriptor)  # noqa: PTH112
        if len(writes) > failing_write and not os.path.isdir(descriptor):  # noqa: PTH112
            os.ftruncate(descriptor, os.fstat(descriptor).st_size - 9)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(beliefrl.TrainingError, match="No space left"):
            beliefrl.train("varibad", "gridworld", out=run, config=TINY, progress=False)
    assert not list(run.rglob("*.partial"))
    assert_same_run(beliefrl.resume(run, progress=False), tiny_run)


def test_a_write_that_the_system_refuses_keeps_the_checkpoint(tmp_path, tiny_run):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    before, size = fingerprint(run / "checkpoints"), latest_checkpoint(run).stat().st_size
    process = start(
        "resume",
        run,
        "--frames",
        38_400,
        "--quiet",
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"},
    )
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size - 100, size - 100))
    _, errors = process.communicate()
    assert process.returncode == 1 and len(errors.splitlines()) == 1 and "Cannot write" in errors
    assert fingerprint(run / "checkpoints") == before


def test_resume_to_a_new_total(tmp_path, tiny_run, capsys):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    assert "already trained for 19,200" in refusal(capsys, "resume", run, "--frames", 100)
    before = fingerprint(run)
    beliefrl.resume(run, progress=False)
    assert fingerprint(run) == before
    assert beliefrl.resume(run, frames=24_000, progress=False).frames == 24_000
    assert read_columns(run / "metrics.csv")["frames"].tolist() == list(range(480, 24_001, 480))


def test_a_non_finite_loss_is_named_and_the_last_checkpoint_is_good(tmp_path, monkeypatch):
    update = VariBAD.update

    def poisoned(self, state, trials, key):
        moments = state.belief.task_moments
        moments = moments._replace(mean=jnp.where(state.frames > 1500, jnp.nan, moments.mean))
        return update(
            self, state.replace(belief=state.belief.replace(task_moments=moments)), trials, key
        )

    monkeypatch.setattr(VariBAD, "update", poisoned)
    settings = TINY | {"run.frames": 4000, "decoder.task": "description"}
    with pytest.raises(beliefrl.TrainingError, match=r"^loss/task is not finite"):
        beliefrl.train("varibad", Doors(), out=tmp_path / "run", config=settings, progress=False)
    assert 1000 <= beliefrl.Run(tmp_path / "run").frames < 1500
    assert np.isfinite(beliefrl.load(tmp_path / "run").belief.mean).all()


def test_a_non_finite_reward_blames_the_environment(tmp_path):
    class Bad(Doors):
        def step(self, *arguments):
            state, observation, reward, ended, info = super().step(*arguments)
            return state, observation, reward / ended, ended, info

    with pytest.raises(beliefrl.TrainingError, match="environment gave a reward"):
        beliefrl.train("memoryless", Bad(), out=tmp_path / "run", progress=False)


@pytest.mark.slow
def test_pretraining_leaves_the_policy_alone_and_each_phase_is_traced_once(tmp_path, monkeypatch):
    update, traces = VariBAD.update, []
    monkeypatch.setattr(VariBAD, "update", lambda *given: traces.append(1) or update(*given))
    settings = TINY | {"run.frames": 2000, "belief.pretrain_frames": 1000}
    run = beliefrl.train("varibad", Doors(), out=tmp_path / "run", config=settings, progress=False)
    metrics = read_columns(run.path / "metrics.csv")
    np.testing.assert_array_equal(
        np.isfinite(metrics["loss/policy"][1:]), metrics["frames"][:-1] >= 1000
    )
    assert np.isfinite(metrics["loss/reward"][1:]).all()
    assert len(traces) == 1


def test_the_safetensors_library_reads_every_kind_of_array_that_we_write(tmp_path):
    kinds = (bool, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.float32, np.float64)
    arrays = {
        f"{kind.__name__} é {shape}": np.arange(np.prod(shape)).reshape(shape).T.astype(kind)
        for kind in kinds
        for shape in ((), (0, 2), (3, 5))
    }
    save_tree(tmp_path / "file", arrays, {})
    np.testing.assert_equal(stored := load_file(tmp_path / "file"), arrays)
    assert all((stored[x].dtype, stored[x].shape) == (y.dtype, y.shape) for x, y in arrays.items())

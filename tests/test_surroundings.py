"""The caller's JAX options and caches, other libraries, and the limits of the machine."""

import json
import os
import subprocess
import sys
from unittest import mock

import host_envs
import jax
import pytest
from helpers import TINY, assert_same_run

import beliefrl
from beliefrl import cluster, jax_options, machine

SHORT = {"run.frames": 480, "run.trials_per_iteration": 8, "run.evaluations": 1}
SHORT |= {"run.evaluation_trials": 8, "run.workers": 0}


def python(program, *arguments, cwd=None, **variables):
    environment = {k: x for k, x in (os.environ | variables).items() if x is not None}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def other_options():
    options = {"jax_enable_x64": True, "jax_default_prng_impl": "rbg"}
    options |= {"jax_threefry_partitionable": False, "jax_numpy_dtype_promotion": "strict"}
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    yield
    assert {name: jax.config.values[name] for name in options} == options
    for name, value in before.items():
        jax.config.update(name, value)


def test_the_callers_jax_options_change_no_result(tmp_path, tiny_run, request):
    def used(run):
        agent = beliefrl.load(run, seed=0)
        agent.new_task()
        action = agent.act([0, 0], deterministic=False)
        agent.observe([0, 1], -0.1, False)
        return beliefrl.evaluate(run, trials=21), action, agent.belief.mean.tolist()

    expected = used(tiny_run)
    request.getfixturevalue("other_options")
    run = beliefrl.train("varibad", "gridworld", out=tmp_path / "run", config=TINY, progress=False)
    assert_same_run(run, tiny_run)
    assert used(run) == expected and not beliefrl.check_env("bandit").mistakes
    assert beliefrl.export(run, out=tmp_path / "export").is_dir() and beliefrl.report(run).is_file()


def test_an_environment_keeps_the_callers_options(tmp_path, other_options):
    seen = set()

    class InJax(host_envs.HostDoors):
        def step(self, action):
            seen.add(jax.config.jax_enable_x64)
            return super().step(action)

    beliefrl.train("memoryless", host_envs.doors(InJax), out=tmp_path, config=SHORT)
    assert seen == {True}


def test_a_gpu_multiplies_in_float32():
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        assert dict(jax_options._options.__wrapped__())[jax.default_matmul_precision] == "highest"


COMPILES = """
import json, sys, jax, jax.numpy as jnp
for name, value in json.loads(sys.argv[1]).items():
    jax.config.update(name, value)
from beliefrl.compiling import compile_program
compile_program(lambda x: jnp.sin(x) + 1)(1.0)
print(json.dumps({k: x for k, x in jax.config.values.items() if "cache" in k}))
"""
LEAST_TIME, MOST_BYTES = (
    "jax_persistent_cache_min_compile_time_secs",
    "jax_compilation_cache_max_size",
)


def test_the_cache_has_a_limit_mends_itself_and_leaves_the_callers_options(tmp_path):
    def options(**given):
        variables = {"JAX_COMPILATION_CACHE_DIR": None, LEAST_TIME.upper(): None}
        done = python(COMPILES, json.dumps(given), XDG_CACHE_HOME=str(tmp_path), **variables)
        assert "Error" not in done.stderr
        return json.loads(done.stdout)

    found = options(**{LEAST_TIME: 0})
    assert found[LEAST_TIME] == 0 and found[MOST_BYTES] == 2**30
    (entry,) = tmp_path.glob("beliefrl/*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    # As 0.1.0 left its entries.
    (tmp_path / "beliefrl" / "older-cache").touch()
    options(**{LEAST_TIME: 0})
    assert entry.stat().st_size > 100
    found = options(jax_compilation_cache_dir=str(tmp_path / "own"))
    assert (found[LEAST_TIME], found[MOST_BYTES]) == (1, -1)


def test_onnx_runtime_loads_with_its_telemetry_off(tmp_path, tiny_run):
    folder = beliefrl.export(tiny_run, out=tmp_path / "export")
    (folder / "onnxruntime.py").write_text("import os\nprint(os.getenv('ORT_DISABLE_TELEMETRY'))\n")
    for program in ("import agent", "import beliefrl.envs.onnx_models, onnxruntime"):
        assert python(program, cwd=folder, ORT_DISABLE_TELEMETRY=None).stdout == "1\n"


def test_ray_asks_no_metadata_server_on_a_host_with_tpus():
    from ray._private.accelerators import tpu

    with mock.patch.object(tpu.requests, "get") as get:
        with cluster.on_loopback():
            assert tpu.TPUAcceleratorManager.get_current_node_accelerator_type() is None
            assert tpu.TPUAcceleratorManager.get_current_node_tpu_name() is None
        assert not get.called
        get.return_value.status_code = 404
        tpu.TPUAcceleratorManager.get_current_node_tpu_name()
        assert get.called


def test_a_ray_that_cannot_be_guarded_is_not_started(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with (
        mock.patch("ray.init") as init,
        pytest.raises(beliefrl.UsageError, match="cannot be kept off the network"),
        cluster.connected("local"),
    ):
        pass
    assert not init.called


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/memory.max": "1000"}),
        ("0::/", {"cpu.max": "100000 100000", "memory.max": "1000"}),
        (
            "3:cpu,cpuacct:/a\n4:memory:/a",
            {"cpu/a/cpu.cfs_quota_us": "9", "cpu/a/cpu.cfs_period_us": "10"}
            | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}
            | {"memory/memory.limit_in_bytes": "1000", "memory.max": "max"},
        ),
    ],
)
def test_a_containers_quotas_count(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path / "none")
    assert machine.usable_cores() == 64 and machine.total_memory() > 10**8
    monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path)
    assert (machine.usable_cores(), machine.total_memory(), machine.free_memory()) == (1, 1000, 0)


def test_a_study_passes_no_descriptors_as_windows_cannot(tmp_path):
    asked = {"methods": ["memoryless"], "envs": ["bandit"], "seeds": [0], "settings": SHORT}
    with mock.patch.object(subprocess, "Popen", wraps=subprocess.Popen) as popen:
        assert beliefrl.study(asked, out=tmp_path, progress=False).results
    assert popen.called and not any("pass_fds" in call.kwargs for call in popen.call_args_list)

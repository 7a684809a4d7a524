"""Real Ray, on loopback."""

import contextlib
import ipaddress
import runpy
import socket

import psutil
import pytest
import ray
from helpers import ROOT, assert_same_run, refusal
from study_project import QUICK, comparable, project

import beliefrl
from beliefrl import cluster
from beliefrl.studies import on_ray

TWO_NODES = runpy.run_path(str(ROOT / "benchmarks" / "two_nodes.py"))
STUDY = f'methods = ["memoryless"]\nenvs = ["line.py:family"]\nseeds = [0, 1]\n{QUICK}'


@pytest.mark.slow
def test_a_node_killed_midway_loses_and_doubles_nothing(tmp_path):
    file = project(tmp_path / "code", STUDY)
    local = beliefrl.study(file, out=tmp_path / "local", jobs=1, progress=False)
    remote = TWO_NODES["study_with_a_kill"](file, tmp_path / "ray", seconds=0)
    assert not remote.failures and comparable(remote) == comparable(local)
    runs = [sorted(study.path.glob("runs/*/*/*")) for study in (local, remote)]
    for one, other in zip(*runs, strict=True):
        assert_same_run(one, other)
        assert (one / "run.json").read_text() == (other / "run.json").read_text()


def test_a_local_ray_keeps_to_loopback_steps_simulators_and_brings_runs_home(tmp_path, monkeypatch):
    file = project(tmp_path / "code", STUDY.replace("[0, 1]", "[0]"))
    (file.parent / "line.py").write_text(
        (file.parent / "line.py")
        .read_text()
        .replace('float((Path(__file__).parent / "gain.txt").read_text())', "1.5")
    )
    settings = {"run.trials_per_iteration": 8, "run.evaluations": 1, "run.frames": 96}
    train = ("memoryless", f"{file.parent}/line.py:family")
    alone = beliefrl.train(*train, out=tmp_path / "alone", config=settings, progress=False)
    before = set(psutil.Process().children(recursive=True))
    with cluster.connected("local"):
        settings |= {"run.ray": "local", "run.workers": min(2, cluster.usable_cores())}
        assert_same_run(
            beliefrl.train(*train, out=tmp_path / "actors", config=settings, progress=False), alone
        )
        ends = []
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                assert not any(word.endswith("dashboard.py") for word in process.cmdline())
                ends += [
                    end.ip for x in process.net_connections() for end in (x.laddr, x.raddr) if end
                ]
        assert ends and all(
            ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends
        )

        # The first task comes home unfinished, and the second goes on from what it brought.
        slices, submit = iter([1e-3, 600]), on_ray.RayTasks.submit

        def sliced(self, units, job):
            monkeypatch.setattr(on_ray, "SLICE_SECONDS", next(slices))
            submit(self, units, job)

        monkeypatch.setattr(on_ray.RayTasks, "submit", sliced)
        done = beliefrl.study(file, out=tmp_path / "out", ray="local", progress=False)
        assert len(done.results) == 1 and next(slices, None) is None
    assert not ray.is_initialized()


@pytest.mark.parametrize("kind", ["closed", "silent", "malformed"])
def test_an_unreachable_cluster_fails_quickly(tmp_path, capsys, monkeypatch, kind):
    monkeypatch.setattr(cluster, "_JOIN_SECONDS", 3)
    (tmp_path / "s.toml").write_text('methods = ["rl2"]\nenvs = ["bandit"]\nseeds = [0]')
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if kind == "silent":
            ours.listen()
        address = "127.0.0.1:port" if kind == "malformed" else f"127.0.0.1:{ours.getsockname()[1]}"
        said = refusal(
            capsys, "study", tmp_path / "s.toml", "--out", tmp_path / "out", "--ray", address
        )
    assert ("is no Ray address" if kind == "malformed" else "Cannot reach") in said
    assert not (tmp_path / "out").exists()

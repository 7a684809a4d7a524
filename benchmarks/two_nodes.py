"""Runs a study on two Ray nodes on loopback, and kills one of them while it trains."""

import sys
import threading
import time

import psutil
from ray.cluster_utils import Cluster

import beliefrl
from beliefrl.cluster import on_loopback


def _holds_a_run(process: psutil.Process) -> bool:
    try:
        return any(file.path.endswith("/.lock") for file in process.open_files())
    except psutil.Error:
        return False


def study_with_a_kill(file: str, out: str, seconds: float) -> beliefrl.Study:
    """The second node dies `seconds` after its first run began."""
    with on_loopback():
        quick = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}
        head = {"num_cpus": 1, "include_dashboard": False, "_system_config": quick}
        nodes, killed, over = Cluster(True, head_node_args=head), [], threading.Event()

        def kill(raylet: psutil.Process) -> None:
            while not killed and not over.wait(0.05):
                killed.extend(filter(_holds_a_run, raylet.children()))
            time.sleep(seconds)
            killed[:] = filter(_holds_a_run, raylet.children())
            for process in (raylet, *killed):
                process.kill()

        try:
            raylet = psutil.Process(
                nodes.add_node(num_cpus=1).all_processes["raylet"][0].process.pid
            )
            threading.Thread(target=kill, args=[raylet], daemon=True).start()
            study = beliefrl.study(file, out=out, ray=nodes.address, progress=False)
            if not killed:
                raise RuntimeError("The second node held no run when it was killed.")
            return study
        finally:
            over.set()
            nodes.shutdown()


if __name__ == "__main__":
    study_with_a_kill(sys.argv[1], sys.argv[2], float(sys.argv[3]))

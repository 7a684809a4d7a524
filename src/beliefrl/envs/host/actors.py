"""A simulator in a Ray actor, behind the calls of one in a worker process."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.envs.host import worker
from beliefrl.envs.host.members import Call
from beliefrl.envs.host.simulator import NO_TRIAL
from beliefrl.ray_code_upload import Parcel

_START_SECONDS = 300


class _Actor:
    def load(self, parcel: Parcel, shipment: bytes) -> Any:
        os.environ["JAX_PLATFORMS"] = "cpu"
        self._whereabouts = np.array([NO_TRIAL, 0], np.int64)
        self._mirror = tempfile.mkdtemp(prefix="beliefrl-")
        outcome, value = worker.attempt(parcel.open, Path(self._mirror))
        if outcome == "done":
            outcome, value = worker.attempt(worker.load_simulator, [], shipment, self._whereabouts)
        self._simulator = value if outcome == "done" else None
        return (outcome, None if outcome == "done" else value), self._whereabouts.tolist()

    def call(self, function: Call, *arguments: Any) -> Any:
        # Ray's arrays are read-only, which an environment need not expect of its action.
        own = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
        return worker.attempt(function, self._simulator, *own), self._whereabouts.tolist()

    def close(self) -> None:
        shutil.rmtree(self._mirror, ignore_errors=True)
        if self._simulator is not None:
            self._simulator.close()


class InActor:
    """It holds one CPU of the cluster, and no GPU."""

    def __init__(self, ray: Any, parcel: Parcel, shipment: bytes, timeout: float) -> None:
        self._ray, self._timeout = ray, timeout
        self.whereabouts = np.array([NO_TRIAL, 0], np.int64)
        self._actor = ray.remote(num_cpus=1, num_gpus=0)(_Actor).remote()
        self._pending = self._actor.load.remote(parcel, shipment)

    def load(self) -> tuple[str, Any]:
        late = f"No CPU of the cluster came free in {_START_SECONDS} s. Lower run.workers."
        return self._wait(_START_SECONDS, late)

    def submit(self, function: Call, *arguments: Any) -> None:
        self._pending = self._actor.call.remote(function, *arguments)

    def result(self) -> tuple[str, Any]:
        late = f"Its trials made no step in {self._timeout:g} s. Raise run.env_timeout."
        return self._wait(self._timeout, late)

    def close(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            self._ray.get(self._actor.close.remote(), timeout=2)
        self._ray.kill(self._actor)

    def _wait(self, seconds: float, late: str) -> tuple[str, Any]:
        errors = self._ray.exceptions
        try:
            outcome, self.whereabouts[:] = self._ray.get(self._pending, timeout=seconds)
        except errors.GetTimeoutError:
            return "failed", late
        except errors.RayError as error:
            return "failed", f"Its Ray actor died. {str(error).splitlines()[0]}"
        return outcome

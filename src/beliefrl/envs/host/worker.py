"""The program of a worker process, and the messages that it exchanges with its parent."""

import faulthandler
import mmap
import pickle
import signal
import socket
import traceback
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from beliefrl.envs.host.batched import simulator_for
from beliefrl.envs.host.simulator import Simulator
from beliefrl.errors import UsageError
from beliefrl.importing import import_file


def send(channel: socket.socket, message: Any) -> None:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(len(content).to_bytes(8, "little") + content)


def receive(channel: socket.socket) -> Any:
    """The two sides take turns, so never more than one message is waiting.

    The socket's timeout counts only until a message has begun.
    """
    content = bytearray()
    while len(content) < 8 or len(content) < 8 + int.from_bytes(content[:8], "little"):
        try:
            piece = channel.recv(1 << 18)
        except TimeoutError:
            if content:
                continue
            raise
        if not piece:
            raise EOFError
        content += piece
    return pickle.loads(memoryview(content)[8:])


def attempt(function: Any, *arguments: Any) -> tuple[str, Any]:
    """("done", result), ("refused", message), or ("failed", the environment's own traceback)."""
    try:
        return "done", function(*arguments)
    except UsageError as error:
        return "refused", str(error)
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        return "failed", "".join(report.format()).rstrip()


def load_simulator(files: list[Path], pickled: bytes, whereabouts: Any) -> Simulator:
    for file in files:
        import_file(file)
    family, registered = pickle.loads(pickled)
    register(registered)
    return simulator_for(family, whereabouts)


def register(registered: dict[str, bytes]) -> None:
    # Their packages make the same registrations again once they are imported.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, entry in registered.items():
        if name not in gymnasium.registry and attempt(pickle.loads, entry)[0] == "done":
            gymnasium.registry[name] = pickle.loads(entry)


def serve(output_fd: int, channel_fd: int, whereabouts_fd: int, stack_fd: int) -> None:
    # A scheduler signals every process of a job; the parent needs us until it has saved.
    signal.signal(signal.SIGTERM, lambda *details: None)
    faulthandler.enable(stack_fd, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stack_fd, all_threads=False)
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    channel.setblocking(True)
    whereabouts = np.frombuffer(mmap.mmap(whereabouts_fd, 16), np.int64)
    outcome, simulator = "", None
    try:
        outcome, simulator = attempt(load_simulator, *receive(channel), whereabouts)
        send(channel, (outcome, None if outcome == "done" else simulator))
        while outcome == "done":
            function, arguments = receive(channel)
            send(channel, attempt(function, simulator, *arguments))
    except (EOFError, ConnectionError):
        if isinstance(simulator, Simulator):
            simulator.close()

"""The part of an export's `agent.py` that runs the ONNX files."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from beliefrl.errors import UsageError
from beliefrl.runs.calls import AgentCalls

EXPORT_VERSION = 1


class Agent(AgentCalls):
    """The agent whose files are in `folder`; by default, beside this file."""

    def __init__(self, folder: str | Path | None = None) -> None:
        folder = Path(folder or Path(__file__).parent)
        facts = json.loads((folder / "agent.json").read_text(encoding="utf-8"))
        if facts["format_version"] > EXPORT_VERSION:
            raise UsageError(f"{folder} is a newer export. Use the agent.py that came with it.")
        start = np.array(facts["initial_memory"], np.float32)
        super().__init__(
            facts["observation_space"], facts["action_space"], facts["privileges"], start
        )
        self._acting, self._observing = _Graph(folder / "act.onnx"), _Graph(folder / "observe.onnx")

    def _act(self, inputs: dict[str, Any], deterministic: bool) -> Any:
        if not deterministic:
            raise UsageError("An exported agent acts only deterministically.")
        return self._acting.run(inputs)

    def _observe(self, inputs: dict[str, Any]) -> Any:
        return self._observing.run(inputs)


class _Graph:
    """Its inputs and its output are bound to arrays once, which saves much of each call's time."""

    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        # For networks this small, waking a second thread takes longer than the work.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self._session, self._binding = session, session.io_binding()
        self._inputs = {x.name: _bound(self._binding.bind_input, x) for x in session.get_inputs()}
        self._output = _bound(self._binding.bind_output, session.get_outputs()[0])

    def run(self, inputs: dict[str, Any]) -> Any:
        for name, array in self._inputs.items():
            array[...] = inputs[name]
        self._session.run_with_iobinding(self._binding)
        return self._output.copy()


def _bound(bind: Any, port: Any) -> Any:
    array = np.zeros(port.shape, np.float32)
    bind(port.name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    return array[0]

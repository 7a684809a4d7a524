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
        options = onnxruntime.SessionOptions()
        # For networks this small, waking a second thread takes longer than the work.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._acting, self._observing = (
            onnxruntime.InferenceSession(folder / name, options, providers=["CPUExecutionProvider"])
            for name in ("act.onnx", "observe.onnx")
        )

    def _act(self, inputs: dict[str, Any], deterministic: bool) -> Any:
        if not deterministic:
            raise UsageError("An exported agent acts only deterministically.")
        return self._acting.run(["action"], inputs)[0]

    def _observe(self, inputs: dict[str, Any]) -> Any:
        return self._observing.run(["next_memory"], inputs)[0]

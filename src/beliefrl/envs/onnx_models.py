"""Opening a user's ONNX model."""

from pathlib import Path
from typing import Any

import numpy as np

from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure, import_extra


def open_model(path: Path | str) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UsageError(f"Cannot read {path} as ONNX: {describe_failure(error)}") from error


def dtype_of(port: Any) -> np.dtype:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    if name not in np.sctypeDict and name != "float":
        raise UsageError(f"The model takes a {port.type}, which is no array of plain numbers.")
    return np.dtype("float32" if name == "float" else name)

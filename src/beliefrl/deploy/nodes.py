"""An ONNX graph that is simplified as it is written.

In networks this small, ONNX Runtime's time goes by the number of nodes and not by the arithmetic.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray
"""The name of a tensor in the graph, or a constant."""
Shape = tuple[int, ...]
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Or": 0, "And": 1}


class _Node(NamedTuple):
    kind: str
    inputs: tuple[Value, ...]
    attributes: dict[str, Any]


class Nodes:
    def __init__(self) -> None:
        self._made: dict[str, _Node] = {}
        self._unreshaped: dict[str, tuple[str, Shape]] = {}

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Lists and whole numbers among `inputs` are taken as int64 constants."""
        values = tuple(x if isinstance(x, Value) else np.array(x, np.int64) for x in inputs)
        name = f"{kind.lower()}_{len(self._made)}"
        self._made[name] = _Node(kind, values, attributes)
        return name

    def elementwise(self, kind: str, inputs: list[Value], keeps_shape: list[bool]) -> str:
        """`keeps_shape` says which inputs have the shape of the result."""
        if kind in ("Add", "Mul", "Max", "Min") and not isinstance(inputs[0], str):
            inputs, keeps_shape = inputs[::-1], keeps_shape[::-1]
        x = inputs[0]
        if len(inputs) == 2 and isinstance(x, str) and keeps_shape[0]:
            constant = _uniform(inputs[1])
            if constant is not None and constant == _NEUTRAL.get(kind):
                return x
            floor = self._made.get(x)
            if kind == "Min" and constant is not None and floor and floor.kind == "Max":
                low = _uniform(floor.inputs[1])
                if low is not None and low.dtype == np.float32:
                    return self.add("Clip", floor.inputs[0], low, constant)
            if kind == "Add" and constant == 0.5:
                halved = self._operand(
                    self._operand(self._operand(x, "Mul", 0.5), "Tanh"), "Mul", 0.5
                )
                if halved is not None:
                    return self.add("Sigmoid", halved)
        return self.add(kind, *inputs)

    def reshape(self, x: str, old: Shape, new: Shape) -> str:
        x, old = self._unreshaped.get(x, (x, old))
        if old == new:
            return x
        name = self.add("Reshape", x, new)
        self._unreshaped[name] = (x, old)
        return name

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> str:
        positive = self._operand(condition, "Greater", 0)
        if isinstance(chosen, str) and positive == chosen and _uniform(otherwise) == 0:
            return self.add("Relu", chosen)
        return self.add("Where", condition, chosen, otherwise)

    def finish(
        self, result: Value, name: str
    ) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
        """The nodes and constants that `result` needs, which becomes the output `name`."""
        nodes: list[onnx.NodeProto] = []
        constants: list[onnx.TensorProto] = []

        def named(value: Value) -> str:
            if isinstance(value, str):
                return value
            constants.append(numpy_helper.from_array(value, f"constant_{len(constants)}"))
            return constants[-1].name

        needed = {name}
        everything = self._made | {name: _Node("Identity", (result,), {})}
        for output, node in reversed(everything.items()):
            if output in needed:
                inputs = [*map(named, node.inputs)]
                needed.update(inputs)
                # Before 1.22, ONNX Runtime refuses a graph in which it has fused unnamed nodes.
                nodes.append(
                    helper.make_node(node.kind, inputs, [output], output, **node.attributes)
                )
        return nodes[::-1], constants

    def _operand(self, value: Value | None, kind: str, constant: float | None = None) -> str | None:
        """x, if `value` is kind(x) or kind(x, constant)."""
        node = self._made.get(value) if isinstance(value, str) else None
        if node is None or node.kind != kind or not isinstance(node.inputs[0], str):
            return None
        return node.inputs[0] if constant is None or _uniform(node.inputs[1]) == constant else None


def _uniform(value: Value) -> np.ndarray | None:
    """The one number that fills a constant."""
    if isinstance(value, str) or not value.size or (value != value.flat[0]).any():
        return None
    return np.asarray(value.flat[0])

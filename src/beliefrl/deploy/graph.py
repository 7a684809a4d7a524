"""From a traced JAX function to an ONNX graph.

Only the primitives that policies use are covered. jax2onnx covers more, but rests on JAX's private
modules and fails on JAX 0.12.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jax.extend.core import Literal
from onnx import helper

from beliefrl.collection.translating import INNER_CALLS, needed_equations
from beliefrl.deploy.nodes import Nodes, Value
from beliefrl.errors import UsageError
from beliefrl.importing import describe_failure

_OPSET, _IR_VERSION = 18, 8
_DIRECT = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "copy": "Identity",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}
_CHANNELS_LAST = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}
_MOVED: dict[str, tuple[int, ...]] = {
    "gather": (0,),
    "rev": (0,),
    "dynamic_slice": (0,),
    "scatter": (0, 2),
    "pad": (0, 1),
    "dynamic_update_slice": (0, 1),
}
"""Operations that only move entries, with the inputs that they move. Indices must be constant."""
_IN_OTHER_TERMS: dict[str, Callable[..., Any]] = {
    "erfc": lambda x, **_: 1 - jax.lax.erf(x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "integer_pow": lambda x, y: math.prod([x if y > 0 else 1 / x] * abs(y)),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "log1p": lambda x, **_: jnp.log(1 + x),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "square": lambda x, **_: x * x,
}


def to_onnx(function: Callable[[dict[str, Any]], Any], sizes: dict[str, int], output: str) -> bytes:
    """`function` takes float32 vectors by name and returns one.

    In the graph each is a matrix of one row, for which ONNX Runtime fuses a layer into one node.
    """
    shapes = [jax.ShapeDtypeStruct((1, size), np.float32) for size in sizes.values()]
    by_position = jax.vmap(lambda *given: function(dict(zip(sizes, given, strict=True))))
    traced, builder = jax.make_jaxpr(by_position)(*shapes), _Builder()
    (result,) = builder.walk(traced, list(sizes))
    nodes, constants = builder.nodes.finish(result, output)

    def row(name: str, size: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])

    inputs, outputs = [row(*x) for x in sizes.items()], [row(output, traced.out_avals[0].size)]
    graph = helper.make_graph(nodes, output, inputs, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="beliefrl"
    )
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(model, full_check=True)
        onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UsageError(f"This policy cannot be exported: {describe_failure(error)}") from error
    return content


class _Builder:
    def __init__(self) -> None:
        self.nodes = Nodes()

    def walk(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        """Translate what the outputs need, and compute now all that no input affects."""
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        values = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
        values |= zip(jaxpr.invars, arguments, strict=True)

        def read(atom: Any) -> Value:
            dtype = atom.aval.dtype
            return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

        for equation in needed_equations(jaxpr):
            primitive, params = equation.primitive, equation.params
            inputs = [*map(read, equation.invars)]
            if primitive.name in INNER_CALLS:
                results: Any = self.walk(params.get("jaxpr") or params["call_jaxpr"], inputs)
            elif primitive.name in _IN_OTHER_TERMS:
                other = jax.make_jaxpr(partial(_IN_OTHER_TERMS[primitive.name], **params))
                results = self.walk(other(equation.invars[0].aval), inputs)
            elif any(isinstance(value, str) for value in inputs):
                results = self._translate(equation, inputs)
            else:
                results = [*map(np.asarray, jax.tree.leaves(primitive.bind(*inputs, **params)))]
            values |= zip(equation.outvars, jax.tree.leaves(results), strict=True)
        return [*map(read, jaxpr.outvars)]

    def _translate(self, equation: Any, inputs: list[Value]) -> str | list[str]:
        kind, params, node = equation.primitive.name, equation.params, self.nodes.add
        given, made = equation.invars[0].aval, equation.outvars[0].aval
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(made.dtype))
        x: Any = inputs[0]
        if kind in _DIRECT:
            whole = [atom.aval.shape == made.shape for atom in equation.invars]
            return self.nodes.elementwise(_DIRECT[kind], inputs, whole)
        if kind in _REDUCTIONS:
            return node(_REDUCTIONS[kind], x, params["axes"], keepdims=0) if params["axes"] else x
        moved = _MOVED.get(kind, ())
        if (
            moved
            and made.dtype == np.float32
            and not any(isinstance(x, str) for i, x in enumerate(inputs) if i not in moved)
        ):
            flat = [node("Reshape", inputs[i], [-1]) for i in moved]
            return node("Gather", node("Concat", *flat, axis=0), _origins(equation, inputs))
        match kind:
            case "reshape" | "squeeze" if params.get("dimensions") is None or kind == "squeeze":
                return self.nodes.reshape(x, given.shape, made.shape)
            case "broadcast_in_dim":
                lengths = dict(zip(params["broadcast_dimensions"], given.shape, strict=True))
                shape = tuple(lengths.get(axis, 1) for axis in range(made.ndim))
                aligned = self.nodes.reshape(x, given.shape, shape)
                return aligned if given.size == made.size else node("Expand", aligned, made.shape)
            case "transpose":
                return node("Transpose", x, perm=params["permutation"])
            case "convert_element_type":
                return node("Cast", x, to=dtype)
            case "concatenate":
                return node("Concat", *inputs, axis=params["dimension"])
            case "stack":
                parts = [node("Unsqueeze", part, [params["axis"]]) for part in inputs]
                return node("Concat", *parts, axis=params["axis"])
            case "unstack":
                return [
                    node("Gather", x, i, axis=params["axis"]) for i in range(len(equation.outvars))
                ]
            case "split":
                ends = np.cumsum(params["sizes"]).tolist()
                pieces = zip([0, *ends], ends, strict=False)
                return [node("Slice", x, [start], [end], [params["axis"]]) for start, end in pieces]
            case "slice" if given.shape == made.shape:
                return x
            case "slice":
                steps = [[*range(given.ndim)], params["strides"]] if params["strides"] else []
                return node("Slice", x, params["start_indices"], params["limit_indices"], *steps)
            case "select_n" if len(inputs) == 3:
                x = x if given.dtype == bool else node("Cast", x, to=onnx.TensorProto.BOOL)
                return self.nodes.where(x, inputs[2], inputs[1])
            case "conv_general_dilated" if _is_plain_convolution(params):
                kernel = np.ascontiguousarray(np.transpose(inputs[1], (3, 2, 0, 1)))
                planes = node("Transpose", x, perm=(0, 3, 1, 2))
                pads = np.transpose(params["padding"]).ravel().tolist()
                made = node("Conv", planes, kernel, strides=params["window_strides"], pads=pads)
                return node("Transpose", made, perm=(0, 2, 3, 1))
            case "rem":
                return node("Mod", *inputs, fmod=1)
            case "cumsum":
                return node("CumSum", x, params["axis"], reverse=int(params["reverse"]))
            case "ne":
                return node("Not", node("Equal", *inputs))
            case "argmax":
                return node("Cast", node("ArgMax", x, axis=params["axes"][0], keepdims=0), to=dtype)
            case "dot_general":
                ranks, numbers = [x.aval.ndim for x in equation.invars], params["dimension_numbers"]
                if numbers == (((given.ndim - 1,), (0,)), ((), ())) and ranks[1] <= 2:
                    return node("MatMul", *inputs)
                return node("Einsum", *inputs, equation=_einsum(ranks, *numbers))
        raise UsageError(f"This policy uses the JAX operation {kind}, which cannot be exported.")


def _origins(equation: Any, inputs: list[Any]) -> np.ndarray:
    """Where each entry of the result comes from, found by running the operation on positions."""
    inputs, start = list(inputs), 0
    for i in _MOVED[equation.primitive.name]:
        given = equation.invars[i].aval
        inputs[i] = np.arange(start, start := start + given.size, dtype=given.dtype).reshape(
            given.shape
        )
    return np.asarray(equation.primitive.bind(*inputs, **equation.params)).astype(np.int64)


def _is_plain_convolution(params: dict[str, Any]) -> bool:
    spacing = {*params["lhs_dilation"], *params["rhs_dilation"], params["feature_group_count"]}
    return params["dimension_numbers"] == _CHANNELS_LAST and spacing == {1}


def _einsum(ranks: list[int], summed: Any, batched: Any) -> str:
    """The equation of `dot_general`, whose result has the batch axes and then each side's own."""
    left, right = list(ascii_lowercase[: ranks[0]]), list(ascii_lowercase[ranks[0] : sum(ranks)])
    for one, other in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
        right[other] = left[one]
    own = [axis for axis in left + right if (axis in left) != (axis in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join([left[x] for x in batched[0]] + own)}"

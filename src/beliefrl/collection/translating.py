"""From a traced JAX function to a NumPy `Program`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from beliefrl.envs.host.programs import Program

TRIALS = "b"
"""The name of the symbolic number of trials, in traced shapes and in the source."""
Shape = tuple[Any, ...]
_SAME_NAME = "abs ceil cos erf erfc exp expm1 floor log log1p sign sin sqrt square tan tanh"
_ELEMENTWISE = {name: f"{name}({{}})" for name in _SAME_NAME.split()} | {
    "add": "{} + {}",
    "add_any": "{} + {}",
    "and": "{} & {}",
    "div": "{} / {}",
    "eq": "{} == {}",
    "ge": "{} >= {}",
    "gt": "{} > {}",
    "is_finite": "isfinite({})",
    "le": "{} <= {}",
    "logistic": "1 / (1 + exp(-{}))",
    "lt": "{} < {}",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "mul": "{} * {}",
    "ne": "{} != {}",
    "neg": "-{}",
    "not": "~{}",
    "or": "{} | {}",
    "pow": "power({}, {})",
    "rem": "fmod({}, {})",
    "rsqrt": "1 / sqrt({})",
    "select_n": "where({0}, {2}, {1})",
    "sub": "{} - {}",
}
_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
_REDUCTIONS |= {"or": "logical_or", "and": "logical_and"}
INNER_CALLS = (
    "jit",
    "custom_jvp_call",
    "custom_vjp_call",
    "closed_call",
    "remat",
    "remat2",
    "checkpoint",
)
_CHANNELS_LAST = ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


class NotByTrial(Exception):
    """The function mixes trials, or needs JAX."""


class _Value(NamedTuple):
    name: str
    shape: Shape
    """As stored: an axis that is only broadcast has length 1."""
    fixed: bool
    """Whether it depends on the weights alone."""


def translate(traced: Any, weights: int, may_use_jax: bool) -> Program:
    """The first `weights` inputs of the jaxpr stay the same through a batch of trials.

    Raises NotByTrial, unless its shapes are concrete and it `may_use_jax` for what NumPy lacks.
    """
    writer = _Writer(may_use_jax)
    inputs = [
        _Value(
            f"weights[{index}]" if index < weights else f"x{index}", _shape(atom), index < weights
        )
        for index, atom in enumerate(traced.jaxpr.invars)
    ]
    results = writer.walk(traced, inputs)
    outputs = map(writer.dense, results, map(_shape, traced.jaxpr.outvars))
    returned = f"return [{', '.join(x.name for x in outputs)}]"
    arguments = ", ".join([TRIALS, *(x.name for x in inputs[weights:])])
    call = [f"def call({arguments}):", *(f"    {x}" for x in (*writer.each_step, returned))]
    body = [*writer.once, *call, "return call"]
    return Program("\n    ".join(["def bind(constants, weights):", *body]), writer.constants)


class _Writer:
    def __init__(self, may_use_jax: bool) -> None:
        self.once: list[str] = []
        self.each_step: list[str] = []
        self.constants: list[Any] = []
        self._known: dict[Any, _Value] = {}
        self._may_use_jax = may_use_jax
        self._compared: dict[str, list[_Value]] = {}
        """The two sides of each `>`."""
        self._zeros: set[str] = set()

    def walk(self, traced: Any, arguments: Sequence[_Value]) -> list[_Value]:
        """Translates what the outputs need."""
        jaxpr = getattr(traced, "jaxpr", traced)
        held = [self._constant(np.asarray(x)) for x in getattr(traced, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*held, *arguments], strict=True))

        def read(atom: Any) -> _Value:
            dtype = atom.aval.dtype
            return (
                self._constant(np.array(atom.val, dtype))
                if isinstance(atom, Literal)
                else values[atom]
            )

        for equation in needed_equations(jaxpr):
            inputs, params = [*map(read, equation.invars)], equation.params
            if equation.primitive.name in INNER_CALLS:
                results = self.walk(params.get("jaxpr") or params["call_jaxpr"], inputs)
            else:
                try:
                    results = self._translate(equation, inputs)
                except NotByTrial:
                    if not self._may_use_jax:
                        raise
                    results = self._by_jax(equation, inputs)
            values |= zip(equation.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars)]

    def dense(self, x: _Value, shape: Shape) -> _Value:
        return x if x.shape == shape else self._emit(f"expanded({{}}, {_text(shape)})", shape, x)

    def _constant(self, value: Any) -> _Value:
        is_number = isinstance(value, np.ndarray) and value.ndim == 0
        key = (value.dtype, value.tobytes()) if is_number else id(value)
        if key not in self._known:
            self.constants.append(value)
            code = f"constants[{len(self.constants) - 1}]"
            self._known[key] = self._emit(code, getattr(value, "shape", ()))
            self._zeros |= {self._known[key].name} if is_number and value == 0 else set()
        return self._known[key]

    def _emit(self, template: str, shape: Shape, *inputs: _Value) -> _Value:
        code = template.format(*(x.name for x in inputs))
        if code not in self._known:
            fixed = all(x.fixed for x in inputs) and TRIALS not in shape
            self._known[code] = _Value(f"v{len(self.once) + len(self.each_step)}", shape, fixed)
            (self.once if fixed else self.each_step).append(f"{self._known[code].name} = {code}")
            if template.startswith(("{}.reshape", "{}.astype")) and inputs[0].name in self._zeros:
                self._zeros.add(self._known[code].name)
        return self._known[code]

    def _reshaped(self, x: _Value, shape: Shape) -> _Value:
        return x if x.shape == shape else self._emit(f"{{}}.reshape({_text(shape)})", shape, x)

    def _transposed(self, x: _Value, order: Sequence[int]) -> _Value:
        if list(order) == sorted(order):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        return self._emit(f"{{}}.transpose({_text(order)})", shape, x)

    def _sliced(self, x: _Value, whole: Shape, spans: Sequence[tuple[Any, Any, int]]) -> _Value:
        """`spans` has (start, stop, stride) for each axis."""
        parts: list[str] = []
        shape: list[Any] = []
        for stored, length, (start, stop, stride) in zip(x.shape, whole, spans, strict=True):
            if (start, _length(stop), stride) == (0, length, 1):
                parts, shape = [*parts, ":"], [*shape, stored]
                continue
            _require(length != TRIALS)
            count = len(range(start, stop, stride))
            parts.append(f"{start}:{stop}:{stride}" if stored == length else f":{min(count, 1)}")
            shape.append(count if stored == length else min(count, 1))
        return self._emit(f"{{}}[{', '.join(parts)}]", tuple(shape), x) if {*parts} - {":"} else x

    def _translate(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        kind, params = equation.primitive.name, equation.params
        wholes, made = [*map(_shape, equation.invars)], _shape(equation.outvars[0])
        dtypes = [atom.aval.dtype for atom in (*equation.invars, *equation.outvars)]
        _require(not any(jax.dtypes.issubdtype(x, jax.dtypes.extended) for x in dtypes))
        dtype = f"np.{np.dtype(dtypes[-1]).name}"
        if kind == "iota":
            _require(made[axis := params["dimension"]] != TRIALS)
            steps = self._emit(f"arange({made[axis]}, dtype={dtype})", (made[axis],))
            return [self._reshaped(steps, tuple(n if i == axis else 1 for i, n in enumerate(made)))]
        _require(bool(inputs))
        x, whole = inputs[0], wholes[0]
        if kind in _ELEMENTWISE:
            _require(kind != "select_n" or (len(inputs) == 3 and dtypes[0] == np.bool_))
            _require(kind not in ("div", "pow") or dtypes[-2].kind == "f")
            return [self._elementwise(kind, inputs)]
        if (ufunc := _REDUCTIONS.get(kind.removeprefix("reduce_"))) or kind in ("argmax", "argmin"):
            axes = sorted(map(int, params["axes"]))
            _require(all(whole[axis] != TRIALS for axis in axes))
            # Along the last axis of a contiguous array, a sum has one order for every batch.
            order = [*(axis for axis in range(len(whole)) if axis not in axes), *axes]
            flat = (*made, math.prod(whole[axis] for axis in axes))
            rows = self._reshaped(self._transposed(self.dense(x, whole), order), flat)
            if ufunc is None:
                return [self._emit(f"{{}}.{kind}(-1).astype({dtype})", made, rows)]
            _require(flat[-1] > 0 or ufunc == "add")
            return [self._emit(f"{ufunc}.reduce(ascontiguousarray({{}}), -1, {dtype})", made, rows)]
        match kind:
            case "stop_gradient" | "copy":
                return [x]
            case "convert_element_type":
                same = dtypes[0] == dtypes[-1]
                return [x if same else self._emit(f"{{}}.astype({dtype})", x.shape, x)]
            case "integer_pow":
                code = "square({})" if params["y"] == 2 else f"{{}} ** {params['y']}"
                return [self._emit(code, x.shape, x)]
            case "broadcast_in_dim":
                lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
                return [self._reshaped(x, tuple(lengths.get(i, 1) for i in range(len(made))))]
            case "squeeze":
                kept = (n for axis, n in enumerate(x.shape) if axis not in params["dimensions"])
                return [self._reshaped(x, tuple(kept))]
            case "reshape" if params.get("dimensions") is None:
                _require(_size_before_trials(whole) == _size_before_trials(made))
                return [self._reshaped(self.dense(x, whole), made)]
            case "transpose":
                return [self._transposed(x, params["permutation"])]
            case "slice":
                strides = params["strides"] or [1] * len(whole)
                spans = zip(params["start_indices"], params["limit_indices"], strides, strict=True)
                return [self._sliced(x, whole, [*spans])]
            case "split" | "unstack":
                _require(whole[axis := params["axis"]] != TRIALS)
                ends = np.cumsum(params.get("sizes", [1] * whole[axis])).tolist()
                pieces = [
                    self._sliced(
                        x,
                        whole,
                        [(*span, 1) if i == axis else (0, n, 1) for i, n in enumerate(whole)],
                    )
                    for span in zip([0, *ends], ends, strict=False)
                ]
                if kind == "split":
                    return pieces
                return [self._reshaped(p, (*p.shape[:axis], *p.shape[axis + 1 :])) for p in pieces]
            case "concatenate" | "stack":
                axis = params.get("dimension", params.get("axis"))
                parts = [*map(self.dense, inputs, wholes)]
                if kind == "stack":
                    parts = [self._reshaped(p, (*whole[:axis], 1, *whole[axis:])) for p in parts]
                code = f"concatenate(({'{}, ' * len(parts)}), {int(axis)})"
                return [self._emit(code, made, *parts)]
            case "dot_general":
                return [self._product([*map(self.dense, inputs, wholes)], params, made)]
            case "gather":
                return [self._gathered(*map(self.dense, inputs, wholes), params=params, made=made)]
            case "conv_general_dilated":
                spacing = {*params["lhs_dilation"], *params["rhs_dilation"]}
                spacing |= {params["feature_group_count"], params["batch_group_count"]}
                _require(params["dimension_numbers"] == _CHANNELS_LAST and spacing == {1})
                given = (np.array(params[name]).tolist() for name in ("window_strides", "padding"))
                code = "convolved({{}}, {{}}, {}, {})".format(*given)
                return [self._emit(code, made, *map(self.dense, inputs, wholes))]
        raise NotByTrial(kind)

    def _elementwise(self, kind: str, inputs: list[_Value]) -> _Value:
        shape = _broadcast(inputs)
        if kind == "select_n" and inputs[0].name in self._compared:
            # A ReLU. `where` branches on each entry, and is ten times slower.
            above, below = self._compared[inputs[0].name]
            if above == inputs[2] and {below.name, inputs[1].name} <= self._zeros:
                return self._emit("fmax({}, {})", shape, above, inputs[1])
        result = self._emit(_ELEMENTWISE[kind], shape, *inputs)
        if kind == "gt":
            self._compared[result.name] = inputs
        return result

    def _product(self, sides: list[_Value], params: dict[str, Any], made: Shape) -> _Value:
        """One product of matrices for each trial, since BLAS may round a row by its place."""
        summed, shared = params["dimension_numbers"]
        free = [
            [axis for axis in range(len(x.shape)) if axis not in (*summed[i], *shared[i])]
            for i, x in enumerate(sides)
        ]
        lifted = [
            [axis for axis in free[i] if x.shape[axis] == TRIALS] for i, x in enumerate(sides)
        ]
        own = [[axis for axis in free[i] if axis not in lifted[i]] for i in (0, 1)]
        _require(all(sides[0].shape[axis] != TRIALS for axis in summed[0]))
        outer, matrices = [sides[0].shape[axis] for axis in shared[0]], []
        for i, x in enumerate(sides):
            pair = (own[i], summed[i]) if i == 0 else (summed[i], own[i])
            turned = self._transposed(x, [*shared[i], *lifted[i], *pair[0], *pair[1]])
            trials = [TRIALS if lifted[i] else 1] * any(lifted)
            sizes = [math.prod(x.shape[axis] for axis in axes) for axes in pair]
            flat = self._reshaped(turned, (*outer, *trials, *sizes))
            matrices.append(self._emit("ascontiguousarray({})", flat.shape, flat))
        places = [(i, axis) for part in (lifted, own) for i in (0, 1) for axis in part[i]]
        shape = (*outer, *(sides[i].shape[axis] for i, axis in places))
        # With nothing to sum, NumPy's product would take its slow way.
        times = "*" if matrices[0].shape[-1] == 1 else "@"
        product = self._emit(f"({{}} {times} {{}}).reshape({_text(shape)})", shape, *matrices)
        order = [len(outer) + places.index(place) for place in sorted(places)]
        return self._transposed(product, [*range(len(outer)), *order])

    def _gathered(self, *given: _Value, params: dict[str, Any], made: Shape) -> _Value:
        """A gather that takes either one index or the whole of each axis."""
        (x, indices), numbers, sizes = given, params["dimension_numbers"], params["slice_sizes"]
        columns, batch, picks = [*numbers.start_index_map], indices.shape[:-1], {}
        paired = dict(
            zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        )
        _require(params["mode"].name in ("CLIP", "PROMISE_IN_BOUNDS"))
        for axis, (length, size) in enumerate(zip(x.shape, map(_length, sizes), strict=True)):
            if axis in paired:
                shape = [length if i == paired[axis] else 1 for i in range(len(batch))]
                picks[axis] = f"arange({length}).reshape({_text(shape)})"
            elif size == 1 and axis in columns:
                _require(length != TRIALS)
                picks[axis] = (
                    f"minimum(maximum({{1}}[..., {columns.index(axis)}], 0), {length - 1})"
                )
            else:
                _require(length == size)
        _require(any(axis in columns for axis in picks))
        others = [axis for axis in range(len(x.shape)) if axis not in picks]
        offsets = [*map(int, numbers.offset_dims)]
        order = [*(axis for axis in range(len(made)) if axis not in offsets), *offsets]
        shape = [made[axis] for axis in order]
        code = f"{{0}}[{', '.join(picks.values())}].reshape({_text(shape)})"
        picked = self._emit(code, tuple(shape), self._transposed(x, [*picks, *others]), indices)
        return self._transposed(picked, np.argsort(order).tolist())

    def _by_jax(self, equation: Any, inputs: list[_Value]) -> list[_Value]:
        function = self._constant(_compiled(equation))
        given = map(self.dense, inputs, map(_shape, equation.invars))
        # Never fixed: it may be a call of the user's own code.
        results = self._emit(f"{{}}({'{}, ' * len(inputs)})", (TRIALS,), function, *given)
        return [
            self._emit(f"{{}}[{i}]", _shape(x), results) for i, x in enumerate(equation.outvars)
        ]


def needed_equations(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on, in order."""
    needed, equations = {id(atom) for atom in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(atom) in needed for atom in equation.outvars):
            needed |= {id(atom) for atom in equation.invars}
            equations.append(equation)
    return equations[::-1]


def _compiled(equation: Any) -> Callable[..., list[Any]]:
    program = jax.jit(lambda *given: equation.primitive.bind(*given, **equation.params))
    return lambda *given: jax.device_get(jax.tree.leaves(program(*given)))


def _require(holds: bool) -> None:
    if not holds:
        raise NotByTrial


def _length(length: Any) -> Any:
    return int(length) if isinstance(length, int | np.integer) else str(length)


def _shape(atom: Any) -> Shape:
    shape = tuple(map(_length, atom.aval.shape))
    _require([x for x in shape if isinstance(x, str)] in ([], [TRIALS]))
    return shape


def _size_before_trials(shape: Shape) -> int | None:
    return math.prod(shape[: shape.index(TRIALS)]) if TRIALS in shape else None


def _broadcast(values: list[_Value]) -> Shape:
    lengths = zip(*(x.shape for x in values if x.shape), strict=True)
    return tuple(next((n for n in each if n != 1), 1) for each in lengths)


def _text(shape: Sequence[Any]) -> str:
    return f"({''.join(f'{length}, ' for length in shape)})"

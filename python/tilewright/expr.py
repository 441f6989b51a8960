"""Epilogues: elementwise expressions that are fused into a product, with no compiler.

    tw.matmul(a, b, epilogue=lambda acc: tw.expr.silu(acc * scale + bias) + residual)

The function is called once, with a symbol for the product. Numbers and arrays may stand beside
symbols; arrays broadcast to the result's shape as in NumPy. Every value is float32.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from tilewright import _native
from tilewright._ops.dlpack import as_known_array, type_name
from tilewright._ops.recording import uncopied

__all__ = [
    "Expr",
    "abs",
    "cast",
    "erf",
    "exp",
    "gelu",
    "gelu_tanh",
    "load",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "per_column",
    "per_row",
    "reduce",
    "reduce_columns",
    "reduce_rows",
    "relu",
    "round_to_integer",
    "sigmoid",
    "silu",
    "sqrt",
    "store",
    "tanh",
    "where",
]


def _operator(name: str, *, reflected: bool = False) -> Callable[[Expr, Any], Expr]:
    return lambda x, y: _call(name, y, x) if reflected else _call(name, x, y)


class Expr:
    """A node of an epilogue. It has arithmetic; comparisons and `& | ~` give 1 or 0."""

    __slots__ = ("_inputs", "_operation", "_payload")
    __array_ufunc__ = None  # So that `array + expr` comes here, and is not a loop over the array.

    def __init__(self, operation: str, inputs: tuple[Expr, ...] = (), payload: Any = None) -> None:
        self._operation = operation
        self._inputs = inputs
        self._payload = payload

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __radd__ = _operator("add", reflected=True)
    __rsub__ = _operator("subtract", reflected=True)
    __rmul__ = _operator("multiply", reflected=True)
    __rtruediv__ = _operator("divide", reflected=True)
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")

    def __eq__(self, other: Any) -> Expr:  # type: ignore[override]
        return _call("less_equal", self, other) * _call("greater_equal", self, other)

    def __ne__(self, other: Any) -> Expr:  # type: ignore[override]
        return 1 - self.__eq__(other)

    def __and__(self, other: Any) -> Expr:
        return where(self, load(other) != 0, 0)

    def __or__(self, other: Any) -> Expr:
        return where(self, 1, load(other) != 0)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Expr:
        return where(self, 0, 1)

    def __pos__(self) -> Expr:
        return self

    def __neg__(self) -> Expr:
        return _call("negative", self)

    def __abs__(self) -> Expr:
        return _call("abs", self)

    def __pow__(self, power: float) -> Expr:
        """Raises to a power, which must be a whole number or 0.5."""
        if not isinstance(power, numbers.Real) or (power != 0.5 and power % 1 != 0):
            raise ValueError(f"the power is {power!r}; it must be a whole number or 0.5")
        if power == 0.5:
            return sqrt(self)
        if power < 0:
            return 1 / self**-power
        if power <= 1:
            return self if power == 1 else where(self, 1, 1)
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __bool__(self) -> NoReturn:
        raise TypeError("an epilogue's value is a symbol and cannot be tested; use tw.expr.where")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("an epilogue's value is a symbol, not an array; use tw.expr's functions")


def load(value: Any) -> Expr:
    """A number or an array as an expression. Operators and functions do this by themselves."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, numbers.Real | np.bool_):
        return Expr("scalar", payload=float(value))
    array = as_known_array(value, "an array in the epilogue")
    kind = type_name(array)
    if kind == "bool":
        value = uncopied(np.asanyarray(array).astype(np.float16), array, "a boolean array")
    elif getattr(array, "ndim", None) == 0 and _is_plain_number(array, kind):
        return Expr("scalar", payload=float(array))
    return Expr("load", payload=value)


def _is_plain_number(value: Any, kind: str) -> bool:
    """Other 0-d arrays are loaded, and so get the checks that every array does."""
    special = getattr(value, "requires_grad", False) or hasattr(value, "mask")
    special = special or (_native._is_recording() and not np.isscalar(value))  # It may change.
    return not special and kind.startswith(("float", "bfloat", "int", "uint"))


def _call(name: str, *inputs: Any) -> Expr:
    return Expr(name, tuple(map(load, inputs)))


def _vector(name: str, vector: Any) -> Any:
    if isinstance(vector, list | tuple):
        return uncopied(np.array(vector, np.float32), vector, f"{name}'s vector")
    vector = as_known_array(vector, f"{name}'s vector")
    if getattr(vector, "ndim", 0) == 0:
        raise TypeError(f"{name} was given {type(vector).__name__}; it takes a vector")
    return vector


def per_column(vector: Any) -> Expr:
    """One value for each column of the result: [N], or [..., N] for a batch."""
    vector = _vector("per_column", vector)
    return load(vector if vector.ndim == 1 else vector[..., None, :])


def per_row(vector: Any) -> Expr:
    """One value for each row of the result: [M], or [..., M] for a batch."""
    return load(_vector("per_row", vector)[..., None])


_stores: ContextVar[list[Expr]] = ContextVar("stores")
"""The stores of the epilogue being traced, which are kept even if nothing uses their value."""


def store(x: Any, out: Any) -> Expr:
    """An extra output: writes `x` to `out`, which has the result's shape, and returns `x`."""
    node = Expr("store", (load(x),), out)
    _stores.get([]).append(node)
    return node


_REDUCTIONS = ("sum", "max", "min")  # In the order of the native enumeration.


def reduce(x: Any, out: Any, op: str = "sum") -> Expr:
    """An extra output that broadcasts to the result's shape, and returns `x`.

    Each element of `out` gets the "sum", "max" or "min" of the values that fall on it.
    """
    if op not in _REDUCTIONS:
        raise ValueError(f"op is {op!r}; it must be 'sum', 'max' or 'min'")
    node = Expr("reduce", (load(x),), (out, _REDUCTIONS.index(op)))
    _stores.get([]).append(node)
    return node


def _written_vector(name: str, vector: Any) -> Any:
    if isinstance(vector, list | tuple):
        raise TypeError(f"{name} was given {type(vector).__name__}; it writes to an array")
    return _vector(name, vector)


def reduce_rows(x: Any, out: Any, op: str = "sum") -> Expr:
    """As `reduce`, with one number for each row of the result: `out` is [M], or [..., M]."""
    return reduce(x, _written_vector("reduce_rows", out)[..., None], op)


def reduce_columns(x: Any, out: Any, op: str = "sum") -> Expr:
    """As `reduce`, with one number for each column of the result: `out` is [N], or [..., N]."""
    out = _written_vector("reduce_columns", out)
    return reduce(x, out if out.ndim == 1 else out[..., None, :], op)


def cast(x: Any, dtype: Any) -> Expr:
    """Rounds to the precision of float16 or bfloat16."""
    name = _native._dtype_name(dtype)
    return load(x) if name == "f32" else _call(f"round_to_{name}", x)


def where(condition: Any, x: Any, y: Any) -> Expr:
    """`x` where the condition is not 0, else `y`."""
    return _call("where", condition, x, y)


def maximum(x: Any, y: Any) -> Expr:
    """The larger, or NaN if either is."""
    return _call("maximum", x, y)


def minimum(x: Any, y: Any) -> Expr:
    """The smaller, or NaN if either is."""
    return _call("minimum", x, y)


def _function(name: str, doc: str) -> Callable[[Any], Expr]:
    def function(x: Any) -> Expr:
        return _call(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


abs = _function("abs", "|x|")
sqrt = _function("sqrt", "The square root.")
exp = _function("exp", "e to the power x.")
log = _function("log", "The natural logarithm.")
log1p = _function("log1p", "log(1 + x), accurate near 0.")
tanh = _function("tanh", "The hyperbolic tangent.")
erf = _function("erf", "The error function.")
sigmoid = _function("sigmoid", "1 / (1 + exp(-x))")
relu = _function("relu", "maximum(x, 0)")
round_to_integer = _function("round_to_integer", "To the nearest whole number; ties go to even.")
silu = _function("silu", "x * sigmoid(x)")
gelu = _function("gelu", "x times the normal distribution function of x.")
gelu_tanh = _function("gelu_tanh", "GELU's approximation by tanh.")

"""Turns an `epilogue` function into the steps of a native Program."""

from collections.abc import Callable
from typing import Any

from tilewright.expr import Expr

Step = tuple[str, list[int], Any]
"""An operation, the positions of the steps that are its inputs, and its number or array."""


def trace(function: Callable[..., Any], products: int) -> list[Step]:
    """Each node becomes one step, however often it is used. The last step is the result."""
    if not callable(function):
        raise TypeError(f"epilogue is of type {type(function).__name__}; it must be a function")
    result = function(*(Expr("accumulator", payload=number) for number in range(products)))
    if not isinstance(result, Expr):
        raise TypeError(
            f"the epilogue returned {type(result).__name__}; it must return an expression of its "
            "argument, made with operators and tw.expr"
        )

    steps: list[Step] = []
    positions: dict[int, int] = {}
    pending = [result]
    while pending:
        node = pending[-1]
        missing = [child for child in node._inputs if _key(child) not in positions]
        if missing:
            pending.extend(reversed(missing))
        elif _key(pending.pop()) not in positions:
            positions[_key(node)] = len(steps)
            inputs = [positions[_key(child)] for child in node._inputs]
            steps.append((node._operation, inputs, node._payload))
    return steps


def _key(node: Expr) -> int:
    """An array that appears twice is loaded once."""
    return id(node._payload if node._operation == "load" else node)

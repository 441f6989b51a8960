"""Turns an `epilogue` function into the steps of a native Program."""

from collections.abc import Callable
from typing import Any

from tilewright.expr import Expr, _stores, maximum

Step = tuple[str, list[int], Any]
"""An operation, the positions of the steps that are its inputs, and its number or array."""


def trace(function: Callable[..., Any], products: int) -> list[Step]:
    """Each node becomes one step, however often it is used. The last step is the result."""
    if not callable(function):
        raise TypeError(f"epilogue is of type {type(function).__name__}; it must be a function")
    stores: list[Expr] = []
    token = _stores.set(stores)
    try:
        result = function(*(Expr("accumulator", payload=number) for number in range(products)))
    finally:
        _stores.reset(token)
    if not isinstance(result, Expr):
        raise TypeError(
            f"the epilogue returned {type(result).__name__}; it must return an expression of its "
            "argument, made with operators and tw.expr"
        )

    nodes = _in_order([result, *stores])
    if _key(nodes[-1]) != _key(result):  # A store came after it.
        nodes.append(maximum(result, result))
    positions = {_key(node): position for position, node in enumerate(nodes)}
    return [
        (node._operation, [positions[_key(child)] for child in node._inputs], node._payload)
        for node in nodes
    ]


def _in_order(pending: list[Expr]) -> list[Expr]:
    """Lists each node that these depend on once, after its inputs."""
    nodes: dict[int, Expr] = {}
    while pending:
        node = pending[-1]
        missing = [child for child in node._inputs if _key(child) not in nodes]
        if missing:
            pending.extend(reversed(missing))
        else:
            nodes.setdefault(_key(node), pending.pop())
    return list(nodes.values())


def _key(node: Expr) -> int:
    """Identifies a node, so that an array that appears twice is loaded only once."""
    return id(node._payload if node._operation == "load" else node)

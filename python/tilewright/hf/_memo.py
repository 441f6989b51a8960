"""Keeps what has been worked out from a module's parts, for as long as none of them changes.

Reading a hundred modules takes Python as long as a short query takes the operators. Comparing them
with a snapshot takes microseconds.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tilewright import _native
from tilewright.hf import _stock, _stored
from tilewright.hf._parameter import PackedParameter

_ATTRIBUTE = "_tilewright_memo"

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys()

_Value = TypeVar("_Value")


def _containers_of(module: Any) -> Iterator[Any]:
    own = vars(module)
    yield own
    for name, one in own.items():
        # A new child or parameter cannot matter to code that has run without it.
        if isinstance(one, dict | list) and (one or name in _HOOKS or name not in _BOOKKEEPING):
            yield one
    for weight in module._parameters.values():
        if isinstance(weight, PackedParameter):
            yield from (vars(weight), vars(weight.stored))


def _contents(container: Any) -> tuple[Any, ...]:
    is_dict = isinstance(container, dict)
    return container, *(itertools.chain(*dict.items(container)) if is_dict else container)


class _Snapshot:
    """A module's descendants as they are now. It does not keep the module itself alive."""

    def __init__(self, root: Any) -> None:
        _, *parts = root.modules()
        configs = (vars(one).get("config") for one in (root, *parts))
        containers = [
            root._modules,
            _global_forward_hooks,
            _global_forward_pre_hooks,
            ALL_ATTENTION_FUNCTIONS._local_mapping,
            ALL_ATTENTION_FUNCTIONS._global_mapping,
            *(vars(config) for config in configs if hasattr(config, "__dict__")),
            *itertools.chain(*map(_containers_of, parts)),
        ]
        self._config = vars(root).get("config")  # Its id must not be used again.
        self._contents = tuple(map(_contents, {id(one): one for one in containers}.values()))
        self.tensors = [*root.parameters(), *root.buffers()]
        self._attributes = (
            *((one, "__class__", type(one)) for one in (*parts, *self.tensors)),
            *_stock.snapshot(itertools.chain(*map(_stock.watched_code, set(map(type, parts))))),
        )
        self._plain = [one for one in self.tensors if _is_dense(one)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._plain))
        # A vector has moved if its address has. The views keep that from being used again.
        self._views = [one.detach() for one in self._plain]
        self._matrices = [
            pair for pair in zip(self._plain, self._views, strict=True) if pair[0].ndim > 1
        ]

    def holds(self) -> bool:
        return (
            _native._are_unchanged(self._contents, self._attributes)
            and list(map(torch.Tensor.data_ptr, self._plain)) == self._addresses
            and all(itertools.starmap(torch.Tensor.is_set_to, self._matrices))
        )


def _is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.is_cpu
    )


class _Memo:
    def __init__(self) -> None:
        self.entry: tuple[Any, _Snapshot, Any] | None = None
        _memos.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy of the module, or a pickle, has no memo."""
        return type(None), ()


_memos: "weakref.WeakSet[_Memo]" = weakref.WeakSet()


def _forget_all() -> None:
    for memo in list(_memos):
        memo.entry = None


# Otherwise a loop that rewrites every weight would leave a second copy of the model in the memos.
_stored.on_opening.append(_forget_all)


def remembered(module: Any, describe: Callable[..., _Value], *key: Any) -> _Value | None:
    """Returns `describe(module, *key)`, or None if a gradient must reach a parameter.

    `describe` may read the module's config and descendants. Any other attribute must be in `key`.
    """
    if (memo := vars(module).get(_ATTRIBUTE)) is None:
        memo = vars(module)[_ATTRIBUTE] = _Memo()
    entry, situation = (
        memo.entry,
        (key, id(module), id(vars(module).get("config")), _stock.is_capturing()),
    )
    if entry is None or entry[0] != situation or not entry[1].holds():
        memo.entry = None
        with torch.no_grad():
            value = describe(module, *key)
        entry = situation, _Snapshot(module), value
        if not any(
            isinstance(one, PackedParameter) and one.stored.is_open for one in entry[1].tensors
        ):
            memo.entry = entry
    if torch.is_grad_enabled() and any(one.requires_grad for one in entry[1].tensors):
        return None
    return cast(_Value, entry[2])

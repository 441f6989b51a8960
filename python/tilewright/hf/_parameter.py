"""A packed weight as a parameter that torch, transformers and PEFT can read and write."""

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch.compiler import is_compiling
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode
from torch.utils._pytree import tree_map_only

from tilewright.hf._stored import FLOAT_TYPES, Stored
from tilewright.torch._handles import handle_of_source, source_of

Order = Literal["rows", "columns", "interleaved"]
"""Where a weight has its outputs: in rows as `nn.Linear` does, in columns as `Conv1D` does, or in
columns that alternate between gate and up, as gpt-oss does."""

_aten = torch.ops.aten
_OWN_ATTRIBUTES = ("stored", "handle", "order")

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _eager(function: _Function) -> _Function:
    """Keeps `torch.compile` out of a function, even where it runs between two graphs."""
    return cast(_Function, torch.compiler.disable(function))


def _oriented(tensor: Any, order: Order) -> Any:
    """Turns a parameter's tensor into the [..., N, K] that `Stored` holds, or back."""
    return tensor if order == "rows" else tensor.mT


class PackedParameter(torch.Tensor):  # type: ignore[misc]
    """A tensor with the stock weight's shape, type and values, and no memory but a `Stored`.

    An operator that only reads it gets a temporary copy. One that writes to it, or returns a view
    of it, gets the tensor of `Stored.open`. A compiled graph takes `handle`, which finds the
    current values each time that it runs.
    """

    stored: Stored
    handle: Any
    order: Order

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def pack(weight: Any, format: str | None, order: Order) -> Any:
        """A parameter with the values of `weight`, rounded to `format`."""
        stored = Stored.pack(_oriented(weight.detach(), order), format, order == "interleaved")
        return nn.Parameter(_of_stored(stored, order), requires_grad=False)

    @staticmethod
    def of_packed(
        packed: Any,
        order: Order,
        dtype: Any,
        format: str | None = None,
        requires_grad: bool = False,
    ) -> Any:
        """A parameter of type `dtype` whose values are `packed`, with any gate's rows first."""
        shape = _oriented(torch.empty(packed.shape, device="meta"), order).shape
        meta = _oriented(torch.empty(shape, dtype=dtype, device="meta"), order)
        stored = Stored(packed, meta, format, order == "interleaved")
        return nn.Parameter(_of_stored(stored, order), requires_grad)

    @property
    def data(self) -> Any:
        return self._open()

    @data.setter
    @_eager
    def data(self, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"data is of type {type(value).__name__}; it must be a tensor")
        if isinstance(value, PackedParameter) and value.order == self.order:
            self._become(value.detach())
            return
        value = value.data
        if not self._can_pack(value):
            replace_in_place(self, nn.Parameter(value, self.requires_grad))
        elif not self.stored.is_view(matrix := _oriented(value, self.order)):
            self._become(_of_stored(self.stored.successor(matrix), self.order))

    def _is_traced(self) -> bool:
        return is_compiling() or not hasattr(self, "stored")

    def _values(self) -> Stored:
        if not hasattr(self, "stored"):  # A compiler is tracing. This makes it break the graph.
            raise UnsupportedOperatorException(_aten.alias.default)
        return self.stored

    @_eager
    def _open(self, pin: bool = False) -> Any:
        return _oriented(self._values().open(pin), self.order)

    @_eager
    def _read(self) -> Any:
        return _oriented(self._values().read(), self.order)

    def _can_pack(self, value: Any) -> bool:
        return bool(
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout == torch.strided
            and value.dtype in FLOAT_TYPES.values()
            and value.ndim == self.ndim
            and value.numel() > 0
            and (value.is_contiguous() or value.mT.is_contiguous())
        )

    def _become(self, other: Any) -> None:
        torch.Tensor.data.__set__(self, other)
        self.stored, self.handle = other.stored, other.handle

    # These reach for a tensor's memory without going through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        return self._open().numpy(force=force)

    def tolist(self) -> Any:
        return self._read().tolist()

    def apply_(self, function: Callable[[Any], Any]) -> Any:
        self._open().apply_(function)
        return self

    def data_ptr(self) -> Any:
        return 0 if self._is_traced() else self._open(pin=True).data_ptr()

    def const_data_ptr(self) -> Any:
        return self.data_ptr()

    def untyped_storage(self) -> Any:
        # Callers compare the addresses of storages to find ties, so none may be used twice.
        tensor: Any = super() if self._is_traced() else self._open(pin=True)
        return tensor.untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._open().__dlpack__(**options)

    def __repr__(self) -> str:
        if not hasattr(self, "stored"):
            return f"PackedParameter(size={tuple(self.shape)}, dtype={self.dtype})"
        return f"PackedParameter({self._read()!r})"

    def __copy__(self) -> Any:
        """Returns a copy that shares the weight, as a stock tensor's copy does."""
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        other = _of_stored(copy.deepcopy(self.stored, memo), self.order)
        vars(other).update(copy.deepcopy(foreign_attributes(self), memo))
        return other.requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Order, Any]]:
        return ["handle"], (self.order, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Any], context: tuple[Order, Any], shape: Any, strides: Any
    ) -> Any:
        handle, (order, dtype) = inner["handle"], context
        tensor = _wrapper(handle, order, dtype, shape, strides)
        if type(handle) is torch.Tensor and handle.is_cpu:  # Otherwise a compiler is tracing.
            operand: Any = source_of(handle, "handle")
            tensor.stored = operand.__self__
        return tensor

    @classmethod
    @_eager
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(operator)
        if shortcut and (result := shortcut(*args, **kwargs)) is not None:
            return result
        # In inference mode, operators such as `linear` and `to` arrive whole.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return _run_unpacked(operator, args, kwargs)


def _wrapper(handle: Any, order: Order, dtype: Any, shape: Any, strides: Any) -> Any:
    with torch.inference_mode(False):
        tensor = torch.Tensor._make_wrapper_subclass(
            PackedParameter, shape, strides=strides, dtype=dtype, device=handle.device
        )
    tensor.handle, tensor.order = handle, order
    # Otherwise native code that goes around the dispatcher would follow a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def _of_stored(stored: Stored, order: Order) -> Any:
    meta = _oriented(stored.meta, order)
    with torch.inference_mode(False):
        handle = handle_of_source(stored.operand, stored.meta.shape, [0] * meta.ndim)
    tensor = _wrapper(handle, order, meta.dtype, meta.shape, meta.stride())
    tensor.stored = stored
    return tensor


def foreign_attributes(parameter: Any) -> dict[str, Any]:
    """Returns the attributes that other libraries have set, as transformers does on loading."""
    return {name: value for name, value in vars(parameter).items() if name not in _OWN_ATTRIBUTES}


def replace_in_place(old: Any, new: Any) -> None:
    """Makes the parameter `old` into `new`, so that ties and references to it stay valid.

    It raises RuntimeError, and changes nothing, if a view or a compiled graph refers to `old`.
    """
    attributes = foreign_attributes(old)
    torch.utils.swap_tensors(old, new)
    vars(old).update(attributes)


def _before_shallow_copy(target: Any, source: Any) -> Any:
    """Gives a packed `source` real memory for `target.data = source`, which shares that memory.

    torch asks only this operator before it copies the address. The weight then stays unpacked.
    """
    is_packed = isinstance(source, PackedParameter) and hasattr(source, "stored")
    if is_packed and not isinstance(target, PackedParameter):
        torch.Tensor.data.__set__(source, source._open())
    return _aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# The operator never reaches `__torch_dispatch__`. Calls on plain tensors do not have this key.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _before_shallow_copy, "PythonTLSSnapshot")


def _run_unpacked(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any operator of torch on real tensors. Its schema says which it may write or alias."""
    opened = []

    def unpack(value: Any, argument: Any) -> Any:
        def one(parameter: Any) -> Any:
            is_fake = type(parameter.handle) is FakeTensor
            if is_fake and operator.is_view and not get_innermost_proxy_mode():
                # The compiler describes an input that is a view by taking it again from its base.
                shape, strides = parameter.shape, parameter.stride()
                return parameter.handle.new_empty_strided(shape, strides, dtype=parameter.dtype)
            # Other libraries' schemas, such as those of the collectives, leave their writes out.
            # That of `set_` does not say that the result shares its source's memory.
            is_complete = operator.namespace == "aten" and operator.overloadpacket is not _aten.set_
            if argument.alias_info is None and is_complete:
                return parameter._read()
            opened.append((parameter, parameter._open()))
            return opened[-1][1]

        return tree_map_only(PackedParameter, one, value)

    schema = operator._schema.arguments
    named = {argument.name: argument for argument in schema}
    result = operator(
        *map(unpack, args, schema),
        **{name: unpack(value, named[name]) for name, value in kwargs.items()},
    )
    for parameter, tensor in opened:
        # `set_`, `t_` and `resize_` change which memory a tensor is, or how it is laid out.
        if not parameter.stored.is_view(_oriented(tensor, parameter.order)):
            parameter.data = tensor
    originals = {id(tensor): parameter for parameter, tensor in opened}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _view(weight: Any, order: Order, shape: Any, strides: Any) -> Any:
    view = _wrapper(weight.handle, order, weight.dtype, shape, strides)
    if hasattr(weight, "stored"):
        view.stored = weight.stored
    return view


def _detach(weight: Any) -> Any:
    return _view(weight, weight.order, weight.shape, weight.stride())


def _transpose(weight: Any) -> Any:
    order: Order = "columns" if weight.order == "rows" else "rows"
    return _view(weight, order, weight.shape[::-1], weight.stride()[::-1])


def _mm(x: Any, weight: Any, bias: Any = None) -> Any:
    if not isinstance(weight, PackedParameter) or weight.order != "columns":
        return None
    if any(isinstance(other, PackedParameter) for other in (x, bias)) or x.dtype != weight.dtype:
        return None
    with torch.no_grad():  # This runs below autograd, which has recorded the call already.
        return torch.ops.tilewright.linear(x, weight.handle, bias, activations="float")


def _addmm(bias: Any, x: Any, weight: Any, **factors: Any) -> Any:
    return None if factors or bias.shape != weight.shape[1:] else _mm(x, weight, bias)


def _embedding(weight: Any, ids: Any, *_: Any, **_options: Any) -> Any:
    if not isinstance(weight, PackedParameter) or weight.order != "rows":
        return None
    return torch.ops.tilewright.embedding(ids, weight.handle, out_dtype=weight.dtype)


# These operators need no unpacking, so a stock `forward` stays fast. Each returns None for a call
# that it cannot handle.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    _aten.detach.default: _detach,
    _aten.t.default: _transpose,
    _aten.mm.default: _mm,
    _aten.addmm.default: _addmm,
    _aten.embedding.default: _embedding,
}

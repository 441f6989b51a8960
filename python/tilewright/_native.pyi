from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, final, overload, type_check_only

import numpy as np
from numpy.typing import NDArray

from tilewright._formats import QuantizedActivations
from tilewright.expr import Expr

__version__: str

_Array = TypeVar("_Array")
_Activation: TypeAlias = Literal["relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"]
_Epilogue: TypeAlias = Callable[[Expr], Expr] | Callable[[Expr, Expr], Expr]

@type_check_only
class _Info(TypedDict):
    cpu: str
    isa: str
    available_isas: list[str]
    threads: int
    caches: dict[str, int]

@final
class PackedWeights:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    def dequantize(self) -> NDArray[np.float32]: ...
    def rows(self, ids: Any) -> NDArray[np.float32]: ...
    def __getitem__(self, index: slice | tuple[slice, slice]) -> PackedWeights: ...

def info() -> _Info: ...
def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
def set_batch_invariant(on: bool) -> None: ...
def is_batch_invariant() -> bool: ...
def set_fast_math(on: bool) -> None: ...
def is_fast_math() -> bool: ...
def load_tuning(path: str | PathLike[str] | None) -> int: ...
def pack(weight: Any) -> PackedWeights: ...
def matmul(
    a: _Array,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Any = None,
    activation: _Activation | None = None,
    epilogue: _Epilogue | None = None,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    pipeline: str = "auto",
    tile: tuple[int, int, int] | None = None,
    swizzle: int | tuple[int, int] | None = None,
    workers: int | None = None,
    stages: int | None = None,
) -> _Array: ...
@overload
def linear(
    x: QuantizedActivations,
    w: Any,
    bias: Any = None,
    *,
    activation: _Activation | None = None,
    residual: Any = None,
    activations: str = "auto",
    epilogue: _Epilogue | None = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    schedule: str = "auto",
    pipeline: str = "auto",
    tile: tuple[int, int, int] | None = None,
    swizzle: int | tuple[int, int] | None = None,
    workers: int | None = None,
    stages: int | None = None,
) -> Any: ...
@overload
def linear(
    x: _Array,
    w: Any,
    bias: Any = None,
    *,
    activation: _Activation | None = None,
    residual: Any = None,
    activations: str = "auto",
    epilogue: _Epilogue | None = None,
    out: Any = None,
    out_dtype: Any = None,
    out_scale: float | None = None,
    out_zero_point: int | None = None,
    schedule: str = "auto",
    pipeline: str = "auto",
    tile: tuple[int, int, int] | None = None,
    swizzle: int | tuple[int, int] | None = None,
    workers: int | None = None,
    stages: int | None = None,
) -> _Array: ...
def grouped_matmul(
    a: _Array,
    b: Any,
    offs: Any = None,
    *,
    bias: Any = None,
    activation: _Activation | None = None,
    epilogue: Callable[[Expr], Expr] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str = "auto",
    pipeline: str = "auto",
    tile: tuple[int, int, int] | None = None,
    swizzle: int | tuple[int, int] | None = None,
    workers: int | None = None,
    stages: int | None = None,
) -> _Array: ...
def _quantize(weight: Any, format: str, group_size: int, /) -> PackedWeights: ...
def _pack_gguf(raw: Any, type: str, n: int, k: int, /) -> PackedWeights: ...
def _pack_int8(
    weight: Any, scales: Any, zeros: Any, block: tuple[int, int], /
) -> PackedWeights: ...
def _pack_fp8(weight: Any, scales: Any, block: tuple[int, int], /) -> PackedWeights: ...
def _pack_mx(elements: Any, exponents: Any, /) -> PackedWeights: ...
def _pack_gptq(*tensors_and_settings: Any) -> PackedWeights: ...
def _pack_awq(qweight: Any, qzeros: Any, scales: Any, group_size: int, /) -> PackedWeights: ...
def _pack_compressed_tensors(*tensors_and_settings: Any) -> PackedWeights: ...
def _quantize_activations(x: Any, format: str, group_size: int, /) -> tuple[Any, Any]: ...
def _implied_group_size(k: int, groups: int, /) -> int: ...
def _explain(kind: tuple[Any, ...], *choice: Any) -> dict[str, Any]: ...
def _tune(
    kind: tuple[Any, ...],
    path: str | PathLike[str],
    seconds: float,
    progress: Callable[[float], object] | None,
) -> tuple[dict[str, Any], float, float]: ...
def _start_trace(path: str | PathLike[str], /) -> None: ...
def _stop_trace() -> None: ...
def _dtype_name(dtype: Any) -> str: ...
def _repeat_c_call(address: int, words: Sequence[int], count: int, /) -> None: ...
def _repeat_matmul(a: Any, b: Any, out: Any, count: int, /) -> None: ...
def _multiply_at_peak(dtype: str, rounds: int, /) -> float: ...
def _read_at_peak(memory: NDArray[np.float32], streams: int, distance: int, /) -> None: ...
def _lambda_gemm(a: Any, b: Any, bias: Any, residual: Any, out: Any, callback: bool, /) -> None: ...

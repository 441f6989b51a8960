"""Products on the model."""

from collections.abc import Callable
from typing import Any

from tilewright import _native
from tilewright.aicore._distributed import tune_distributed
from tilewright.aicore._options import Options, given_options, types_of
from tilewright.aicore._run import Run, Tuned, run_of


def simulate(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = "f16",
    out_dtype: Any = None,
    batches: int = 1,
    weights: str | None = None,
    activations: str = "auto",
    **options: Any,
) -> Run:
    """Checks and times an M×K by K×N product, with no arithmetic. `Options` has the options.

    `dtype` is "f16", "bf16", "f32" or "int8"; on the 950 also "fp8_e4m3", "mxfp8" or "mxfp4".
    `weights` is a quantised format of B, and `activations` is then as in `linear`. A tile that
    overflows a buffer raises ValueError.
    """
    given = given_options(Options(), options)
    problem = m, n, k, batches, types_of(given, dtype, out_dtype, weights, activations)
    return run_of("matmul", (m, n, k), given, _native._chip_simulate(problem, given))


def matmul(
    a: Any,
    b: Any,
    *,
    dtype: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    return_run: bool = False,
    **options: Any,
) -> Any:
    """a @ b, computed through the model's buffers, with `simulate`'s options.

    The operands have one type, and int8 gives int32. With `return_run`, it gives (result, Run).
    """
    if isinstance(b, _native.PackedWeights):
        raise TypeError("b is packed weights; pass those to aicore.linear")
    given = given_options(Options(), options)
    result, run = _native._chip_matmul(a, b, dtype, out, out_dtype, given)
    if not return_run:
        return result
    m, n = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    return result, run_of("matmul", (m, n, a.shape[-1]), given, run)


def tune(
    m: int,
    n: int,
    k: int,
    *,
    dtype: Any = "f16",
    out_dtype: Any = None,
    batches: int = 1,
    weights: str | None = None,
    activations: str = "auto",
    operator: str | None = None,
    seconds: float = 5.0,
    progress: Callable[[float], object] | None = None,
    **options: Any,
) -> Tuned:
    """Searches the tiles, stages, swizzle, pipeline and schedule that `options` do not fix.

    It begins no new attempt after `seconds`, and ends sooner if no single change helps. `progress`
    is told how much of that time has passed, from 0 to 1.

    With an `operator` and its `ranks`, as in `simulate_distributed`, it searches the pipeline, the
    interval, the vector cores that communicate and both swizzles.
    """
    if operator is not None:
        if batches != 1:
            raise ValueError("batches is for a product, and not for an operator")
        types = dtype, out_dtype, weights, activations
        return tune_distributed(operator, (m, n, k), types, seconds, progress, **options)
    left_open = Options(swizzle=None, pipeline="auto", schedule="auto")
    given = given_options(left_open, options)
    problem = m, n, k, batches, types_of(given, dtype, out_dtype, weights, activations)
    best, untuned, finished = _native._chip_tune(problem, given, seconds, progress)
    return Tuned(run_of("matmul", (m, n, k), given, best), untuned, finished)

"""What each suite times."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import tilewright as tw
from tilewright import _native
from tilewright._tools.bench import choices, encoder, layers, quantized, recurrent
from tilewright._tools.bench.heat import LINEAR_SHAPES, Entry, Heat, Shape, entry_of, name_of
from tilewright._tools.bench.problem import Array, Problem, gemm_problem, random, right_operands
from tilewright._tools.bench.race import repeating


def _matmul(label: str, problem: Problem) -> Entry:
    a, copies, out = problem.a, problem.copies, problem.new_output()
    return entry_of(
        label, problem, lambda copy, count: _native._repeat_matmul(a, copies[copy], out, count), out
    )


GEMM_SHAPES: list[Shape] = [
    *((size, size, size) for size in (64, 256, 1024, 4096)),
    (1023, 1025, 1027),
    (512, 2048, 1280),
    (64, 64, 65536),
    *((m, 4096, 4096) for m in (1, 8, 32, 128)),
    (512, 14336, 4096),
]


def gemm(shapes: list[Shape] | None) -> Iterator[Heat]:
    """f32, nothing packed ahead."""

    def prepare(label: str, shape: Shape, transposed: bool) -> list[Entry]:
        return [_matmul(label, gemm_problem(shape, transposed=transposed))]

    for shape in shapes or GEMM_SHAPES:
        for layout in ("[K,N]", "[N,K]"):
            label = f"{name_of(shape)} {layout}"
            yield Heat(label, partial(prepare, label, shape, layout == "[N,K]"))


def linear(shapes: list[Shape] | None) -> Iterator[Heat]:
    """Packed weights that come from memory, and activations of the same type."""

    @lru_cache(maxsize=1)
    def weights(n: int, k: int, dtype: str) -> tuple[list[Array], list[tw.PackedWeights]]:
        copies = right_operands(n, k, dtype=dtype, transposed=True, cold=True)
        return copies, [tw.pack(b.T) for b in copies]

    def prepare(label: str, shape: Shape, dtype: str) -> list[Entry]:
        m, n, k = shape
        copies, packed = weights(n, k, dtype)
        problem = Problem(random(m, k, dtype=dtype), copies, prepack=True)
        x, out = problem.a, problem.new_output()
        run = repeating(lambda copy: tw.linear(x, packed[copy], out=out))
        return [entry_of(label, problem, run, out)]

    for dtype in ("f32", "bf16", "f16"):
        for shape in shapes or LINEAR_SHAPES:
            label = f"{name_of(shape)} {dtype}"
            yield Heat(label, partial(prepare, label, shape, dtype))


def epilogue(shapes: list[Shape] | None) -> Iterator[Heat]:
    """The bare product, then gelu(a @ b + bias) + residual in four ways."""

    def prepare(shape: Shape) -> list[Entry]:
        m, n, k = shape
        [b] = right_operands(n, k, dtype="f32", transposed=True, cold=False)
        a, bias, residual = random(m, k), random(n), random(m, n)
        bare = Problem(a, [b])
        fused = replace(bare, bias=bias, residual=residual)

        def entry(label: str, call: Callable[[Array], object]) -> Entry:
            out = fused.new_output()
            return entry_of(f"{name_of(shape)} {label}", fused, repeating(lambda _: call(out)), out)

        def expression(acc: tw.expr.Expr) -> tw.expr.Expr:
            return tw.expr.gelu(acc + bias) + residual

        built_in = partial(tw.linear, a, b.T, bias, activation="gelu", residual=residual)
        composed = partial(_native._lambda_gemm, a, b, bias, residual)
        return [
            _matmul(f"{name_of(shape)} bare", bare),
            entry("built-in", lambda out: built_in(out=out)),
            entry("tw.expr", lambda out: tw.matmul(a, b, epilogue=expression, out=out)),
            entry("C++ with a callback", lambda out: composed(out, True)),
            entry("C++ lambda", lambda out: composed(out, False)),
        ]

    for shape in shapes or [(512, 4096, 1024)]:
        yield Heat(name_of(shape), partial(prepare, shape))


SUITES = {
    "gemm": gemm,
    "linear": linear,
    "epilogue": epilogue,
    "quant": quantized.quant,
    "schedule": choices.schedule,
    "policy": choices.policy,
    "attention": layers.attention,
    "decode": layers.decode,
    "ffn": layers.ffn,
    "moe": layers.moe,
    "recurrent": recurrent.recurrent,
    "encoder": encoder.encoder,
}
SUITES_WITH_PEERS = tuple(name for name in SUITES if name not in ("schedule", "policy"))

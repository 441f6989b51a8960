"""The `quant` suite: every weight format, with the activations that it is usually run with."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright._tools.bench.heat import LINEAR_SHAPES, Entry, Heat, Shape, name_of
from tilewright._tools.bench.problem import (
    Array,
    Problem,
    QuantizedWeights,
    ScaledRows,
    aligned_copy,
    cold_bytes,
    random,
)
from tilewright._tools.bench.race import Contender, repeating


@dataclass(frozen=True)
class Source:
    pack: Callable[[], tw.PackedWeights]
    nbytes: int
    gguf: Array | None = None
    rows: ScaledRows | None = None


@dataclass(frozen=True)
class Format:
    source: Callable[[int, int], Source]
    depth: int
    """What K must be a multiple of."""

    bits: int
    """The width of its codes or, if it has a codebook, of the range of its levels."""

    activations: str = "int8"
    """The argument of `linear`, or "per token" for int8 that the caller has quantised."""


def byte_peak_multiple(bits: int, isa: str) -> int:
    """The peak rate of multiplying codes of that many bits by bytes, divided by the f32 peak.

    Without a dot-product instruction, codes of more than 6 bits take twice the multiplies.
    """
    has_dot_product = isa not in ("portable", "neon", "avx2", "avx512")
    return 4 if has_dot_product or bits <= 6 else 2


def _bytes(*shape: int) -> Array:
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def _scales(*shape: int) -> Array:
    return (random(*shape) / 2000 + 0.001).astype(np.float16)


def _gguf(name: str, bits: int, depth: int, size: int, *scales_at: int) -> tuple[str, Format]:
    """Makes GGUF blocks of `size` bytes, which are random except for their scales."""

    def source(n: int, k: int) -> Source:
        blocks = _bytes(n * k // depth, size)
        for offset in scales_at:
            blocks[:, offset : offset + 2] = _scales(len(blocks), 1).view(np.uint8)
        if name == "mxfp4":
            blocks[:, 0] = 118 + blocks[:, 0] % 3
        if name == "nvfp4":
            blocks[:, :4] = 8 + blocks[:, :4] % 16
        if name == "iq1_m":  # The top of its scale is the top of its last byte.
            blocks[:, -1] = 0x10 + blocks[:, -1] % 16
        if name == "q8_0":  # Its quantiser never gives -128, and ggml relies on that.
            blocks[:, 2:][blocks[:, 2:] == 128] = 0
        return Source(lambda: tw.pack_gguf(blocks.ravel(), name, (n, k)), blocks.nbytes, blocks)

    return name, Format(source, depth, bits, "auto")


def _int8(n: int, k: int) -> Source:
    codes, scales = _bytes(n, k).view(np.int8), _scales(n).astype(np.float32)
    nbytes = codes.nbytes + scales.nbytes
    return Source(lambda: tw.pack_int8(codes, scales), nbytes, rows=ScaledRows(codes, scales))


def _int4(n: int, k: int) -> Source:
    groups = math.ceil(k / 128)
    codes, zeros = (
        _bytes(n, k // 2).view(np.int32).T,
        _bytes(groups, math.ceil(n / 8) * 4).view(np.int32),
    )
    tensors = codes, zeros, _scales(groups, n)
    return Source(lambda: tw.pack_gptq(*tensors, group_size=128), sum(x.nbytes for x in tensors))


def _finite_fp8(n: int, k: int) -> Array:
    codes: Array = (_bytes(n, k) & 0xBF).view(ml_dtypes.float8_e4m3fn)
    return codes


def _fp8(n: int, k: int) -> Source:
    codes, scales = _finite_fp8(n, k), _scales(math.ceil(n / 128), math.ceil(k / 128))
    return Source(
        lambda: tw.pack_fp8(codes, scales, block=(128, 128)), codes.nbytes + scales.nbytes
    )


def _mxfp8(n: int, k: int) -> Source:
    codes, exponents = _finite_fp8(n, k), 118 + _bytes(n, k // 32) % 3
    return Source(lambda: tw.pack_mx(codes, exponents), codes.nbytes + exponents.nbytes)


FORMATS: dict[str, Format] = dict(
    [
        _gguf("q4_0", 4, 32, 18, 0),
        _gguf("q4_1", 4, 32, 20, 0, 2),
        _gguf("q4_k", 4, 256, 144, 0, 2),
        _gguf("iq4_nl", 4, 32, 18, 0),
        _gguf("mxfp4", 4, 32, 17),
        _gguf("q5_0", 5, 32, 22, 0),
        _gguf("q5_1", 5, 32, 24, 0, 2),
        _gguf("q5_k", 5, 256, 176, 0, 2),
        _gguf("q6_k", 6, 256, 210, 208),
        _gguf("q8_0", 8, 32, 34, 0),
        _gguf("q2_k", 2, 256, 84, 80, 82),
        _gguf("q3_k", 3, 256, 110, 108),
        _gguf("iq1_s", 5, 256, 50, 0),
        _gguf("iq1_m", 5, 256, 56),
        _gguf("iq2_xxs", 7, 256, 66, 0),
        _gguf("iq2_xs", 7, 256, 74, 0),
        _gguf("iq2_s", 7, 256, 82, 0),
        _gguf("iq3_xxs", 6, 256, 98, 0),
        _gguf("iq3_s", 5, 256, 110, 0),
        _gguf("iq4_xs", 4, 256, 136, 0),
        _gguf("tq1_0", 2, 256, 54, 52),
        _gguf("tq2_0", 2, 256, 66, 64),
        _gguf("nvfp4", 4, 64, 36),
        ("w8a8", Format(_int8, 1, 8)),
        ("w8a8_per_token", Format(_int8, 1, 8, "per token")),
        ("w4a8", Format(_int4, 8, 4)),
        ("w8a16", Format(_int8, 1, 8, "float")),
        ("w4a16", Format(_int4, 8, 4, "float")),
        ("fp8", Format(_fp8, 1, 8, "float")),
        ("mxfp8", Format(_mxfp8, 32, 8, "float")),
    ]
)


@lru_cache(maxsize=1)
def _weights(name: str, n: int, k: int) -> tuple[Source, list[tw.PackedWeights], Array]:
    source = FORMATS[name].source(n, k)
    packed = [source.pack() for _ in range(min(math.ceil(cold_bytes() / source.nbytes), 2000))]
    return source, packed, packed[0].dequantize()


def prepare(name: str, shape: Shape, x: Array | None = None) -> list[Entry]:
    m, n, k = shape
    source, packed, values = _weights(name, n, k)
    activations = FORMATS[name].activations
    rounds = activations in ("auto", "int8")
    weights = QuantizedWeights(name, source.nbytes, len(packed), rounds, source.gguf)
    problem = Problem(random(m, k) if x is None else x, [values.T], quantized=weights)
    out = problem.new_output()
    if activations == "per token":
        assert source.rows is not None
        given = tw.quantize_activations(problem.a, group_size=-1)
        tokens = ScaledRows(aligned_copy(given.values), given.scales.reshape(m))
        exact = tokens.codes * tokens.scales[:, None]
        problem = replace(problem, a=exact, integers=(tokens, source.rows))
        linear = partial(tw.linear, tw.QuantizedActivations(tokens.codes, tokens.scales), out=out)
    else:
        linear = partial(tw.linear, problem.a, activations=activations, out=out)
    run = repeating(lambda copy: linear(packed[copy]))
    return [Entry(problem, Contender(f"{name_of(shape)} {name}", run, len(packed), lambda: out))]


def quant(shapes: list[Shape] | None) -> Iterator[Heat]:
    """Weights that come from memory. K is rounded up to what a format's blocks need."""
    for name, form in FORMATS.items():
        for m, n, k in shapes or LINEAR_SHAPES:
            shape = m, n, math.ceil(k / form.depth) * form.depth
            yield Heat(f"{name_of(shape)} {name}", partial(prepare, name, shape))

"""Emitted PTO assembles, and its folder is whole. The C++ tests run the text itself."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from reference import SCHEDULES

import tilewright as tw
from tilewright._cli import main
from tilewright.aicore import CHIPS, emit, emit_attention

PTOAS = shutil.which("ptoas", path=Path(sys.executable).parent)
PIPELINES = ["small", "pingpong", "preload", "preload_async", "resident_a", "shuffle_k", "padded"]
SMALL = {"l1_tile": (32, 64, 64), "cores": 3}
M, N, K = 70, 100, 320


def gated(acc):
    return tw.expr.gelu(acc + np.ones(N, np.float16)) * np.ones((M, 1), np.float32)


def clamped(acc):
    residual = np.ones((M, N), np.float32)
    return tw.expr.where(acc < residual, tw.expr.tanh(acc), float("-inf")) + tw.expr.erf(acc)


needs_ptoas = pytest.mark.skipif(not PTOAS and not os.environ.get("CI"), reason="needs ptoas")


def assemble(emitted, folder):
    emitted.write(folder)
    command = emitted.text.splitlines()[1].split()[2:]
    done = subprocess.run([PTOAS, *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    source = (folder / command[-1]).read_text()
    assert "Inf" not in source  # It would not compile.
    return source


@needs_ptoas
@pytest.mark.parametrize("seed", range(14))
def test_ptoas_assembles_a_drawn_composition(seed, tmp_path):
    draw = random.Random(seed).choice
    product = emit(
        *(M, N, K),
        chip=CHIPS[seed % 2],
        pipeline=PIPELINES[seed % len(PIPELINES)],
        schedule=SCHEDULES[seed % len(SCHEDULES)],
        dtype="int8" if seed < 2 else draw(["f16", "bf16", "f32", "int8"]),
        out_dtype="f16" if seed < 2 else None,
        layout_a=draw(["row", "col"]),
        layout_b=draw(["row", "col", "zN"]),
        unit_flag=draw([True, False]),
        epilogue=None if seed < 2 else draw([None, gated, clamped]),
        **(SMALL if seed % 4 else {}),
    )
    assert "TMATMUL" in assemble(product, tmp_path)


@needs_ptoas
@pytest.mark.parametrize("seed", range(4))
def test_ptoas_assembles_drawn_attention(seed, tmp_path):
    draw = random.Random(seed).choice
    attention = emit_attention(
        *(1, draw([2, 8]), 1 if seed % 3 == 0 else 300, 1000, [64, 24, 128, 80][seed]),
        chip=CHIPS[seed % 2],
        kv_heads=2,
        causal=seed != 2,
        dtype=draw(["f16", "bf16", "f32"]),
    )
    assert "TROWMAX" in assemble(attention, tmp_path)


def test_attentions_launch_has_the_numbers_of_its_mask():
    attention = emit_attention(1, 4, 100, 100, 32, kv_heads=2, causal=True, **SMALL)
    launch = attention.tiling(40, 50, batch=3)
    assert [(array.name, array.bytes, array.is_written) for array in launch.arrays[:4]] == [
        ("query", 3 * 4 * 40 * 32 * 2, False),
        ("key", 3 * 2 * 50 * 32 * 2, False),
        ("value", 3 * 2 * 50 * 32 * 2, False),
        ("out", 3 * 4 * 40 * 32 * 2, True),
    ]
    (ends,) = (array for array in launch.arrays if array.name == "numbers_of_rows")
    assert len(ends.contents) == ends.bytes
    assert set(np.frombuffer(ends.contents, np.float32)) == set(range(11, 51))
    assert 0 < launch.microseconds < attention.tiling(400, 500, batch=3).microseconds


def test_the_tiling_function_describes_the_launch():
    product = emit(M, N, K, schedule="split_k", layout_b="zN", **SMALL)
    launch = product.tiling(20, 50, 1000)
    assert launch.cores == 3
    assert [array[:5] for array in launch.arrays[:3]] == [
        ("a", "f16", "row", 20 * 1000 * 2, False),
        ("b", "f16", "zN", 1008 * 64 * 2, False),
        ("out", "f16", "row", 20 * 50 * 2, True),
    ]
    (slots,) = launch.arrays[3:]
    assert slots.workspace_offset == 0
    assert launch.workspace_bytes >= slots.bytes >= 3 * 20 * 50 * 4
    assert product.tiling(96, 64, 64).workspace_bytes == 0


# A device whose memory is the host's, and whose kernel only prints its tiling data's first word.
MOCK_DEVICE = """#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
using aclError = int;
using aclrtStream = void*;
enum { ACL_SUCCESS, ACL_MEM_MALLOC_HUGE_FIRST };
enum { ACL_MEMCPY_HOST_TO_DEVICE, ACL_MEMCPY_DEVICE_TO_HOST };
int aclrtMalloc(void** memory, size_t bytes, int) { return !(*memory = malloc(bytes)); }
int aclrtMemcpy(void* to, size_t, const void* from, size_t n, int) { return !memcpy(to, from, n); }
const auto aclInit = [](auto...) { return 0; };
const auto aclFinalize = aclInit, aclrtSetDevice = aclInit, aclrtResetDevice = aclInit,
    aclrtCreateStream = aclInit, aclrtSynchronizeStream = aclInit, aclrtDestroyStream = aclInit;
extern "C" void launch_NAME(uint32_t cores, void*, void* const*, void* tiling) {
  printf("%u %ld", cores, *static_cast<long*>(tiling));
}
"""


@pytest.mark.parametrize("name", ["product", "attention"])
def test_the_hosts_program_launches_the_same_kernel_and_sees_a_wrong_result(name, tmp_path):
    if name == "product":
        emitted = emit(M, N, K, pipeline="resident_a", schedule="stream_k", epilogue=gated, **SMALL)
        sizes = 33, 200, 130
    else:
        emitted = emit_attention(1, 4, 100, 100, 32, kv_heads=2, causal=True, **SMALL)
        sizes = 33, 200
    emitted.write(tmp_path)
    (tmp_path / "acl").mkdir()
    (tmp_path / "acl" / "acl.h").write_text(MOCK_DEVICE.replace("NAME", name))
    folder = Path(tw.get_blas_library()).parent
    build = [os.environ.get("CXX", "c++"), "-std=c++20", "-I.", "-I", tw.get_include(), "check.cpp"]
    libraries = ["-L", folder, "-ltilewright_aicore", "-ltilewright_ops"]
    subprocess.run([*build, *libraries], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out", *map(str, sizes)], capture_output=True, text=True)
    assert done.stdout == f"3 {emitted.tiling(*sizes).tiling[0]}"
    assert done.returncode == 1
    assert "out differs from the model's" in done.stderr


def test_a_kernel_serves_its_own_shape_even_if_that_takes_a_rare_path():
    bias = np.ones(4096, np.float32)
    options = {"chip": "ascend-950", "schedule": "stream_k", "pipeline": "padded"}
    product = emit(7, 4096, 7, epilogue=lambda acc: tw.expr.silu(acc + bias), **options)
    assert product.tiling(7, 4096, 7).cores == 32


@pytest.mark.parametrize(
    ("shape", "message"), [((0, 5, 5), "at least 1"), ((5, 5, 321), "depth of only 320")]
)
def test_a_shape_outside_the_bin_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        emit(M, N, K, pipeline="resident_a", **SMALL).tiling(*shape)


def test_the_command_writes_the_folder_and_may_write_it_again(tmp_path, capsys):
    folder = tmp_path / "new" / "kernel"
    for schedule in ("data_parallel", "stream_k"):
        words = ["emit", "70x100x320", "--l1-tile", "32x32x32", "--schedule", schedule]
        assert main([*words, "-o", str(folder), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert sorted(report["files"]) == sorted(map(str, folder.glob("[!.]*")))
        assert schedule in (folder / "BUILDING.md").read_text()
    edited = (folder / "check.cpp").read_text() + "// Mine."
    (folder / "check.cpp").write_text(edited)
    assert main([*words, "-o", str(folder)]) == 1
    assert (folder / "check.cpp").read_text() == edited


def test_the_command_emits_attention(tmp_path):
    words = ["emit", "1x500x64", "--operator", "attention", "--heads", "8", "--kv-heads", "2"]
    assert main([*words, "--l1-tile", "16x64x64", "--cores", "2", "-o", str(tmp_path)]) == 0
    assert "func.func @attention(" in (tmp_path / "attention.pto").read_text()
    assert "up to 4 queries" in (tmp_path / "BUILDING.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--operator", "ffn"], "ffn cannot be emitted"),
        (["--operator", "attention", "--block-size", "16"], "paged attention cannot be emitted"),
        (["--weights", "int4"], "quantised weights"),
        (["--heads", "2"], "--heads is not for a product"),
        (["--dtype", "f32", "--hf32"], "HF32"),
        ([], "check.cpp is not as Tilewright wrote it"),
    ],
)
def test_a_refused_command_writes_nothing(flags, message, tmp_path, capsys):
    (tmp_path / "check.cpp").write_text("mine")
    assert main(["emit", "64x64x64", "-o", str(tmp_path), *flags]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

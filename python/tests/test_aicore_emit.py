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
from tilewright.aicore import CHIPS, emit

PTOAS = shutil.which("ptoas", path=Path(sys.executable).parent)
PIPELINES = ["small", "pingpong", "preload", "preload_async", "resident_a", "shuffle_k", "padded"]
SMALL = {"l1_tile": (32, 64, 64), "cores": 3}
M, N, K = 70, 100, 320


def gated(acc):
    return tw.expr.gelu(acc + np.ones(N, np.float16)) * np.ones((M, 1), np.float32)


def clamped(acc):
    residual = np.ones((M, N), np.float32)
    return tw.expr.where(acc < residual, tw.expr.tanh(acc), float("-inf")) + tw.expr.erf(acc)


@pytest.mark.skipif(not PTOAS and not os.environ.get("CI"), reason="needs ptoas")
@pytest.mark.parametrize("seed", range(28))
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
    product.write(tmp_path)
    command = product.text.splitlines()[1].split()[2:]
    done = subprocess.run([PTOAS, *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TMATMUL" in (tmp_path / "product.cpp").read_text()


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
extern "C" void launch_product(uint32_t cores, void*, void* const*, void* tiling) {
  printf("%u %ld", cores, *static_cast<long*>(tiling));
}
"""


def test_the_hosts_program_launches_the_same_kernel_and_sees_a_wrong_result(tmp_path):
    product = emit(M, N, K, pipeline="resident_a", schedule="stream_k", epilogue=gated, **SMALL)
    product.write(tmp_path)
    (tmp_path / "acl").mkdir()
    (tmp_path / "acl" / "acl.h").write_text(MOCK_DEVICE)
    folder = Path(tw.get_blas_library()).parent
    build = [os.environ.get("CXX", "c++"), "-std=c++20", "-I.", "-I", tw.get_include(), "check.cpp"]
    libraries = ["-L", folder, "-ltilewright_aicore", "-ltilewright_ops"]
    subprocess.run([*build, *libraries], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out", "33", "200", "130"], capture_output=True, text=True)
    assert done.stdout == f"3 {product.tiling(33, 200, 130).tiling[0]}"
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--operator", "attention"], "attention cannot be emitted"),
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

"""Shows that the seeded tests bite. It builds a copy of the project that has these faults, turns
each on in turn, and names the first test that fails. The exit code is 1 if a fault goes unseen."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
SEEDED_TESTS = "Ops/EveryOperator.*:Ops/Schedules.*:FuzzedIndices.*:Channel.*"
SWITCH = """#include <cstdlib>
inline const int planted_fault = std::atoi(std::getenv("PLANTED_FAULT"));
#define PLANTED(number) (!__builtin_is_constant_evaluated() && planted_fault == (number))
"""


@dataclass(frozen=True)
class Fault:
    name: str
    header: str
    code: str
    """With the expression that it replaces in « »."""

    wrong: str


# fmt: off
FAULTS = [
    Fault("a tile's edge is one short", "tile/multiply.hpp",
          "Ragged ? «columns.size» :", "columns.size - 1"),
    Fault("a panel's ragged edge is not packed", "tile/pack.hpp",
          "source.columns() ? «0» : whole_rows.size", "whole_rows.size"),
    Fault("a window ends one key late", "attention/sequence.hpp", "position + right + «1»", "2"),
    Fault("a run of rows passes the end of its page", "block/pages.hpp",
          "page().extent - «row % page().extent»;", "0"),
    Fault("a block table may name one block too many", "attention/layouts.hpp",
          "block >= «blocks»)", "blocks + 1"),
    Fault("offsets have 32 bits", "core/layout.hpp",
          "return «coordinate * stride»;", "Index{static_cast<int>(coordinate * stride)}"),
    Fault("the softmax does not rescale its values", "tile/softmax.hpp",
          "rescale<V>(row, «factors[row]»)", "1"),
    Fault("a merge does not rescale its total", "tile/softmax.hpp", "total(row) * «own» +", "1"),
    Fault("a block's third piece is left out", "block/sum_slots.hpp",
          "slot < «count»;", "std::min<Index>(count, 2)"),
    Fault("a zero point is ignored", "tile/quantized/byte_dots.hpp",
          "V::splat(«terms.sum»)", "0"),
    Fault("MoE's sums are not cleared", "moe/device.hpp",
          "«own.size * columns», 0.0F", "0"),
    Fault("the last to arrive does not acquire", "kernel/items.hpp",
          "«std::memory_order_acq_rel»", "std::memory_order_relaxed"),
    Fault("nobody waits for a shared panel", "block/panel_ring.hpp",
          "«packed_.load(std::memory_order_acquire)» < whole_portion", "whole_portion"),
    Fault("nobody waits for a slot of the commit ring", "kernel/commit_ring.hpp",
          "«committed_.load(std::memory_order_acquire)» + slots_", "share"),
    Fault("a rank does not wait for its stage to be read", "comm/channel.hpp",
          "{read_, «sent_ - stages + 1»}", "0"),
    Fault("a rank does not wait for a message", "comm/channel.hpp",
          "{ready_, «received_ + 1»}", "received_"),
]
# fmt: on


def plant(copy: Path, number: int, fault: Fault) -> None:
    path = copy / "include/tilewright" / fault.header
    before, right, after = re.split("[«»]", fault.code)
    text = path.read_text()
    if text.count(before + right + after) != 1:
        sys.exit(f"{fault.header} must have '{fault.code}' once, for '{fault.name}'")
    switched = f"{before}(PLANTED({number}) ? {fault.wrong} : {right}){after}"
    path.write_text(text.replace(before + right + after, switched))


def build(copy: Path) -> Path:
    for folder in ("cmake", "examples", "include", "src", "tests"):
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    for number, fault in enumerate(FAULTS, 1):
        plant(copy, number, fault)
    (copy / "switch.hpp").write_text(SWITCH)
    options = ["-DTILEWRIGHT_TESTS=ON", "-DTILEWRIGHT_VARIANT_TESTS=ON", "-DTILEWRIGHT_INSTALL=OFF"]
    run = partial(subprocess.run, cwd=copy, check=True)
    run(["cmake", "-GNinja", "-Bbuild", *options, f"-DCMAKE_CXX_FLAGS=-include {copy}/switch.hpp"])
    run(["cmake", "--build", "build", "--target", "thread_tests"])
    return copy / "build/tests/thread_tests"


def first_failure(program: Path, number: int) -> str | None:
    """The test that failed, crashed or raced. Fault 0 is none."""
    settings = {"PLANTED_FAULT": str(number), "TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run(
        ["setarch", "-R", program, "--gtest_break_on_failure", f"--gtest_filter={SEEDED_TESTS}"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    if done.returncode == 0:
        return None
    test: str = re.findall(r"\[ RUN +\] (\S+)", done.stdout)[-1]
    return test + (" (a race)" if "data race" in done.stderr else "")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        program = build(Path(folder))
        unprovoked, *failures = pool.map(partial(first_failure, program), range(len(FAULTS) + 1))
    if unprovoked:
        sys.exit(f"{unprovoked} fails without a fault")
    for fault, failure in zip(FAULTS, failures, strict=True):
        print(f"{fault.name}: {failure or 'UNSEEN'}")
    sys.exit(0 if all(failures) else 1)


if __name__ == "__main__":
    main()

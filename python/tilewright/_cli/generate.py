import argparse
import math
import sys
from pathlib import Path

from tilewright._cli import launch
from tilewright._cli.arguments import positive

JOB = "continue some prompts with a Llama or Qwen model"
EXAMPLE = 'tilewright generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Hello"'

WEIGHTS = (
    "f32",
    "bf16",
    "f16",
    "q8_0",
    "int8",
    "fp8",
    "fp8_e5m2",
    "mxfp8",
    "q4_0",
    "int4",
    "mxfp4",
)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a name on the hub, a folder of safetensors, or a GGUF file")
    add(
        "--prompt",
        action="append",
        required=True,
        metavar="TEXT",
        help="give several to batch them",
    )
    add("--system", metavar="TEXT", help="a system prompt")
    add("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add(
        "--max-tokens",
        type=positive,
        default=256,
        metavar="N",
        help="new ones for each prompt (default: 256)",
    )

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=positive, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep the likeliest that make up P")
    add("--seed", type=int, help="default: another in each run")

    add = parser.add_argument_group("speed and memory").add_argument
    add("--weights", choices=WEIGHTS, help="convert them as they are loaded (default: as stored)")
    add(
        "--cache",
        choices=("f32", "f16", "bf16", "int8", "fp8"),
        help="default: f16, or f32 with --weights f32",
    )
    add(
        "--no-fast-math", action="store_true", help="round nothing to bf16 for the CPU's bf16 units"
    )
    add("--batch", type=positive, default=8, metavar="N", help="prompts at a time (default: 8)")
    add(
        "--chunk",
        type=positive,
        default=256,
        metavar="N",
        help="prompt tokens in a step (default: 256)",
    )
    add("--threads", type=positive, metavar="N", help="of each rank (default: the CPUs allowed)")
    add("--ranks", type=positive, default=1, metavar="N", help="processes that share the model")


def _check(options: argparse.Namespace) -> None:
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature is {options.temperature}; it must be 0 or more")
    if not 0 < options.top_p <= 1:
        raise ValueError(f"--top-p is {options.top_p}; it must be above 0, and at most 1")
    if options.temperature == 0 and (options.top_k or options.top_p < 1):
        raise ValueError("--top-k and --top-p are for sampling; give a --temperature too")
    if (options.seed or 0) < 0:
        raise ValueError(f"--seed is {options.seed}; it must be 0 or more")


def _as_one_rank(options: argparse.Namespace, path: Path) -> list[str]:
    """This command again, on files that are fetched already."""
    words = [sys.executable, "-m", "tilewright", "generate"]
    for name, value in (vars(options) | {"model": path, "ranks": None, "run": None}).items():
        flag = "--" + name.replace("_", "-")
        for one in value if isinstance(value, list) else [value]:
            if one is not None and one is not False:
                words.append(flag if one is True else f"{flag}={one}")
    return words


def run(options: argparse.Namespace) -> int | None:
    _check(options)
    try:
        from tilewright._generate import conversation, source

        path = source.locate(options.model)
        checkpoint = source.open_checkpoint(path)
    except ModuleNotFoundError as error:
        raise ValueError(f"generate needs {error.name}; install the extra [generate]") from None
    prompts = conversation.encode(checkpoint, options)
    if options.ranks == 1:
        conversation.answer(checkpoint, prompts, options)
        return None
    del checkpoint
    return launch.start(_as_one_rank(options, path), options.ranks)

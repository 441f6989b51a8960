import argparse
import json
import math
import sys
from pathlib import Path

from tilewright._cli import launch
from tilewright._cli.numbers import positive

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
    add("--prompt", action="append", metavar="TEXT", help="give several to batch them")
    add(
        "--prompt-file",
        action="append",
        dest="prompt",
        type=lambda name: None if name == "-" else Path(name),
        metavar="FILE",
        help="a file that holds a prompt; - is standard input, as is giving no prompt",
    )
    # With --ranks, the launcher gives the prompts' tokens on standard input, as JSON.
    add("--encoded-prompts", action="store_true", help=argparse.SUPPRESS)
    add("--system", metavar="TEXT", help="a system prompt")
    add("--raw", action="store_true", help="no chat template; control tokens in a prompt count")
    add(
        "--max-tokens",
        type=positive,
        metavar="N",
        help="new ones for each prompt (default: 256, or the model's limit if that is lower)",
    )

    add = parser.add_argument_group("sampling", "K and P default to the model's own").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest that make up P")
    add("--min-p", type=float, metavar="P", help="keep those P times as likely as the likeliest")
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
        default=512,
        metavar="N",
        help="prompt tokens in a step (default: 512)",
    )
    add("--threads", type=positive, metavar="N", help="of each rank (default: the CPUs allowed)")
    add("--ranks", type=positive, default=1, metavar="N", help="processes that share the model")


def _check(options: argparse.Namespace) -> None:
    if not 0 <= options.temperature < math.inf:
        raise ValueError(f"--temperature is {options.temperature}; it must be 0 or more")
    top_k, top_p, min_p = (
        options.top_k or 0,
        1 if options.top_p is None else options.top_p,
        options.min_p or 0,
    )
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}; it must be above 0, and at most 1")
    if not 0 <= min_p <= 1:
        raise ValueError(f"--min-p is {min_p}; it must be from 0 to 1")
    for flag, value in (("--top-k", top_k), ("--seed", options.seed or 0)):
        if value < 0:
            raise ValueError(f"{flag} is {value}; it must be 0 or more")
    if options.temperature == 0 and (top_k or top_p < 1 or min_p):
        raise ValueError("--top-k, --top-p and --min-p are for sampling; give a --temperature too")
    if options.prompt is None and sys.stdin and sys.stdin.isatty():
        raise ValueError("there is no prompt; give --prompt or --prompt-file, or pipe one in")
    if (options.prompt or []).count(None) > 1:
        raise ValueError("--prompt-file - is given twice; standard input holds one prompt")


def _as_one_rank(options: argparse.Namespace, path: Path) -> list[str]:
    """Returns the command for one rank, which uses the fetched files and the encoded prompts."""
    words = [*launch.own_command(), "generate"]
    done = dict.fromkeys(("ranks", "run", "prompt", "system"))
    for name, value in (vars(options) | done | {"model": path, "encoded_prompts": True}).items():
        flag = "--" + name.replace("_", "-")
        if value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return words


def run(options: argparse.Namespace) -> int | None:
    _check(options)
    options.prompt = options.prompt or [None]
    try:
        from tilewright._models import conversation, source

        path = source.locate(options.model)
        checkpoint = source.open_checkpoint(path)
        if options.ranks == 1:
            conversation.answer(checkpoint, options)
            return None
        prompts = json.dumps(conversation.encode(checkpoint, options)).encode()
    except ModuleNotFoundError as error:
        raise ValueError(f"generate needs {error.name}; install the extra [generate]") from None
    del checkpoint
    return launch.start(_as_one_rank(options, path), options.ranks, input=prompts)

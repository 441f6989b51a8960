"""Runs every linear layer of a real checkpoint through tw.linear, beside PyTorch.

    python examples/checkpoint.py [MODEL_OR_FOLDER] [--tokens 1 32 512]

It needs torch and safetensors, and huggingface_hub to download a model.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import tilewright as tw

DEFAULT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TOKEN_EMBEDDING = re.compile(r"(^|\.)(wte|embed_tokens|embed_in|tokens_embed)$")
OTHER_EMBEDDING = re.compile(r"(^|\.)wpe$|embed")
STORED_TRANSPOSED = {"gpt2", "openai-gpt"}
SUPPORTED_TYPES = {torch.float32, torch.float16, torch.bfloat16}


def find_checkpoint(names: list[str]) -> tuple[str, Path]:
    """The first that is a folder or can be downloaded."""
    reasons = []
    for name in names:
        if Path(name).is_dir():
            return name, Path(name)
        try:
            from huggingface_hub import snapshot_download

            files = ["config.json", "model*.safetensors"]
            return name, Path(snapshot_download(name, allow_patterns=files))
        except Exception as error:  # The hub's client has many kinds.
            reasons.append(f"{name} is not a folder, and did not download ({type(error).__name__})")
    sys.exit("; ".join(reasons))


def linear_layers(folder: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """Each layer's [N, K] weight and its bias."""
    tensors, config = {}, folder / "config.json"
    try:
        for file in sorted(folder.glob("*.safetensors")):
            tensors.update(load_file(file))
        model_type = json.loads(config.read_text()).get("model_type") if config.exists() else None
    except Exception as error:  # So has the file reader.
        sys.exit(f"{folder} could not be read: {error}")

    layers: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {}
    for key, weight in tensors.items():
        name = key.removesuffix(".weight").replace("embed_out", "lm_head")
        if not key.endswith(".weight") or weight.ndim != 2:
            continue
        if weight.dtype not in SUPPORTED_TYPES:
            sys.exit(f"{key} is {weight.dtype}; it must be float32, float16 or bfloat16")
        if TOKEN_EMBEDDING.search(name):
            layers.setdefault("lm_head", (weight, None))  # Tied, unless there is one of its own.
        elif not OTHER_EMBEDDING.search(name):
            transposed = model_type in STORED_TRANSPOSED and name != "lm_head"
            layers[name] = (weight.T if transposed else weight, tensors.get(f"{name}.bias"))
    if not layers:
        sys.exit(f"{folder} has no linear layers in .safetensors files")
    return layers


def time_each(calls: Mapping[str, Callable[[], object]], passes: int) -> dict[str, float]:
    """Goes through the layers in turn, as a model does, so that weights come from memory."""
    time.sleep(0.3)  # The other library's threads fall asleep.
    samples = defaultdict(list)
    for _ in range(passes):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512])
    options = parser.parse_args()
    if min(options.tokens) < 1:
        parser.error("--tokens must be at least 1")

    model, folder = find_checkpoint([options.model] if options.model else DEFAULT_MODELS)
    layers = linear_layers(folder)
    packed = {name: tw.pack(weight) for name, (weight, _) in layers.items()}
    kinds = defaultdict(list)
    for name in layers:
        kind, shape = re.sub(r"^.*\d\.", "", name), "×".join(map(str, packed[name].shape))
        kinds[f"{kind:20}{shape:>12}{packed[name].dtype:>6}"].append(name)

    torch.set_num_threads(tw.get_num_threads())
    torch.manual_seed(0)
    print(f"{model}: {len(layers)} linear layers on {tw.info()['isa']}, with float32 activations.")
    print("PyTorch multiplies a float32 copy of the weights; Tilewright keeps their own type.")
    print("An error is the largest difference from float64, over the largest element.")
    widened = {
        name: (weight.float().contiguous(), None if bias is None else bias.float())
        for name, (weight, bias) in layers.items()
    }

    for tokens in options.tokens:
        inputs = {name: torch.randn(tokens, w.shape[1]) for name, w in packed.items()}
        ours = {n: partial(tw.linear, inputs[n], packed[n], layers[n][1]) for n in layers}
        theirs = {n: partial(torch.nn.functional.linear, inputs[n], *widened[n]) for n in layers}
        passes = 15 if tokens <= 32 else 3
        seconds, torch_seconds = time_each(ours, passes), time_each(theirs, passes)

        print(f"\n{f'{tokens} token(s)':20}{'N×K':>12}{'type':>6}{'ms':>9}", end="")
        print(f"{'PyTorch ms':>12}{'speed-up':>10}{'error':>9}{'PyTorch error':>15}")
        for kind, names in [*kinds.items(), ("all", list(layers))]:
            total, torch_total = (sum(s[n] for n in names) for s in (seconds, torch_seconds))
            figures = f"{total * 1e3:9.2f}{torch_total * 1e3:12.2f}{torch_total / total:9.2f}×"
            if kind == "all":
                print(f"{kind:38}{figures}")
                continue
            error, torch_error = (
                max(relative_error(calls[n](), inputs[n], *widened[n]) for n in names)
                for calls in (ours, theirs)
            )
            print(f"{kind}{figures}{error:9.1e}{torch_error:15.1e}")


def relative_error(
    result: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> float:
    """On the last few tokens."""
    exact = x[-8:].double() @ weight.double().T + (0 if bias is None else bias.double())
    return float((result[-8:] - exact).abs().max() / exact.abs().max())


if __name__ == "__main__":
    main()

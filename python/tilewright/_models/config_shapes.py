"""The linear layers of a transformer, from its Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any

_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def find_config(model: str) -> Path:
    """Finds a model's config from a file, a folder or a name on the hub."""
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    if not path.exists() and not model.startswith((".", "/")) and path.suffix != ".json":
        return _download(model)
    return path


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        return {**config, **config.get("text_config", {})}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a model's config: {error}") from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(f"'{name}' is no file; to fetch it, install huggingface_hub") from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        cause = type(error).__name__
        raise ValueError(f"'{name}' is no file, and could not be fetched ({cause})") from None


def weight_type(config: dict[str, Any]) -> str:
    return _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "f32")


def layer_shapes(config: dict[str, Any]) -> list[tuple[int, int]]:
    """Lists each distinct (N, K) of the attention, the FFN, the experts and the output layer."""

    def size(*names: str, default: int | None = None) -> int:
        value = next((config[name] for name in names if config.get(name) is not None), default)
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"the config's {names[0]} is {value}; it must be a positive integer")
        return value

    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head")
    head = size("head_dim", default=hidden // heads)
    queries, keys = heads * head, size("num_key_value_heads", default=heads) * head
    inner = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    expert = size("moe_intermediate_size", default=inner)

    joined = config.get("model_type") in ("gpt2", "gpt_neox", "phi3")
    widths = [queries + 2 * keys] if joined else [queries, keys]
    widths += [2 * inner if config.get("model_type") == "phi3" else inner]
    widths += [expert] if expert != inner else []
    shapes = [(n, hidden) for n in widths] + [(hidden, k) for k in (queries, inner, expert)]
    return list(dict.fromkeys([*shapes, (size("vocab_size", default=hidden), hidden)]))

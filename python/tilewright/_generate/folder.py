"""A model as transformers saves one: config.json, tokenizer.json and safetensors."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from tilewright._generate.checkpoint import Checkpoint, Stored, config_from
from tilewright._generate.text import Text

OPTIONAL_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "generation_config.json",
    "model.safetensors.index.json",
)


def read_json(path: Path, *, needed: bool = True) -> dict[str, Any]:
    if not path.exists():
        if needed:
            raise ValueError(f"{path.parent} has no {path.name}")
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None


def _text(folder: Path, config: dict[str, Any]) -> Text:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # It raises no narrower kind.
        raise ValueError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = read_json(folder / "tokenizer_config.json", needed=False)
    specials = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, dict | str)
    }
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    stops = (config | read_json(folder / "generation_config.json", needed=False)).get(
        "eos_token_id"
    )
    return Text(
        tokenizer,
        frozenset(stops if isinstance(stops, list) else [] if stops is None else [stops]),
        template,
        specials,
    )


def weight_files(folder: Path) -> list[str]:
    index = read_json(folder / "model.safetensors.index.json", needed=False)
    return sorted(set(index.get("weight_map", {"": "model.safetensors"}).values()))


def open_folder(folder: Path) -> Checkpoint:
    values = read_json(folder / "config.json")
    config = config_from(values)
    files, shapes = {}, {}
    for part in weight_files(folder):
        if not (folder / part).exists():
            raise ValueError(f"{folder} has no {part}")
        try:
            with safe_open(folder / part, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    files[name], shapes[name] = (
                        folder / part,
                        tuple(file.get_slice(name).get_shape()),
                    )
        except SafetensorError as error:
            raise ValueError(f"{folder / part} is cut off or damaged: {error}") from None
    if values.get("tie_word_embeddings"):
        shapes.pop("lm_head.weight", None)
    elif "lm_head.weight" not in shapes:
        raise ValueError("the model has no tensor lm_head.weight, and its embeddings are not tied")

    def read(name: str, rows: slice) -> Stored:
        with safe_open(files[name], "numpy") as file:
            tensor = file.get_slice(name)
            data = tensor[rows] if rows.start != rows.stop else tensor[:1][:0]
        return Stored(data, shapes[name][-1])

    return Checkpoint(config, _text(folder, values), shapes, read)

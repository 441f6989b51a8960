"""A model as transformers saves one. transformers itself reads its text files, without torch."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tilewright._models.checkpoint import Checkpoint, Config, check_architecture, check_tensors
from tilewright._models.files import read_json, read_text
from tilewright._models.folder_config import biased_modules, config_of, rules_of
from tilewright._models.folder_tensors import find_tensors
from tilewright._models.sampling import Rules
from tilewright._models.settings import Settings
from tilewright._models.text import Text, byte_level_bytes, fallback_byte, quietly

ADAPTER, _GENERATION = "adapter_config.json", "generation_config.json"
_BESIDE_THE_TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
)
OPTIONAL_FILES = (ADAPTER, _GENERATION, *_BESIDE_THE_TOKENIZER)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[Any]:
    """Yields the transformers module, and turns any error that it raises into one line."""
    with quietly():
        import transformers

        try:
            yield transformers
        except Exception as error:
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause:
                cause = "its auto_map asks for the model's own code, which generate never runs"
            raise ValueError(f"{what} cannot be read: {type(error).__name__}: {cause}") from None


def refuse_adapter(folder: Path) -> None:
    if (folder / ADAPTER).exists():
        raise ValueError(
            f"{folder} holds an adapter ({ADAPTER}), which generate does not apply; "
            "merge it with PEFT's merge_and_unload, and save the result in a folder of its own"
        )


def read_config(path: Path) -> tuple[Config, Any]:
    """Returns our config and transformers' own config object."""
    stated = read_json(path)
    check_architecture(stated.get("model_type"))
    with _reading(path) as transformers:
        resolved = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(
            copy.deepcopy(stated)
        )
        resolved.standardize_rope_params()  # A model does this too, once every key has been set.
        filled, generation_keys = resolved.to_dict(), vars(transformers.GenerationConfig())
    values = Settings("the model's config.json", stated | filled, filled.keys() - stated.keys())
    return config_of(values, generation_keys), resolved


def _rules(folder: Path, stated: Mapping[str, Any], vocabulary: int) -> Rules:
    """Reads the sampling rules from generation_config.json, or from config.json without it."""
    if (folder / _GENERATION).exists():
        name, values = _GENERATION, read_json(folder / _GENERATION)
    else:
        with _reading(folder / "config.json") as transformers:
            keys = vars(transformers.GenerationConfig())
        name, values = "config.json", {key: stated[key] for key in stated.keys() & keys}
    return rules_of(Settings(f"the model's {name}", values), vocabulary)


def _load_tokenizer(folder: Path, resolved: Any) -> Any:
    """Loads the tokenizer from plain UTF-8 copies, as transformers misreads a byte order mark."""
    names = [name for name in _BESIDE_THE_TOKENIZER if (folder / name).exists()]
    sides = {name: read_json(folder / name) for name in names if name.endswith(".json")}
    if "fast_tokenizer_files" in sides.get("tokenizer_config.json", ()):
        raise ValueError(
            "the model's tokenizer_config.json has fast_tokenizer_files; "
            "generate reads only tokenizer.json"
        )
    if any(folder.glob("additional_chat_templates/*.jinja")) and not (
        any(name.endswith(".jinja") for name in names)
        or sides.get("tokenizer_config.json", {}).get("chat_template")
    ):
        raise ValueError("the model has additional_chat_templates, but none is the default")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("config.json", "tokenizer.json", *names):
            (clean := Path(scratch, name)).parent.mkdir(exist_ok=True)
            clean.write_text(read_text(folder / name), "utf-8")
        what = f"{folder / 'tokenizer.json'}, with {', '.join(sides) or 'no'} settings,"
        try:
            with _reading(what) as transformers:
                return transformers.AutoTokenizer.from_pretrained(
                    scratch, config=resolved, trust_remote_code=False
                )
        except ValueError:
            read_json(folder / "tokenizer.json")  # This gives a clearer error for invalid JSON.
            raise


def _speller(tokenizer: Any) -> Callable[[int, bool], bytes]:
    """Returns a function that spells one token with the tokenizer's decoder.

    Byte tokens bypass the decoder, because it drops the bytes near an invalid one.
    """
    decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
    added, anchor = tokenizer.get_added_tokens_decoder(), len(decode(["a"]))
    is_byte_level, has_bytes = decode(["a", "Ã©"]) == "aé", decode(["a", "<0x41>"]) == "aA"

    def spell(token: int, first: bool) -> bytes:
        piece = tokenizer.id_to_token(token)
        if piece is None or (token in added and added[token].special):
            return b""
        if is_byte_level:
            return piece.encode() if token in added else byte_level_bytes(piece)
        if has_bytes and (byte := fallback_byte(piece)):
            return byte
        return str(decode([piece]) if first else decode(["a", piece])[anchor:]).encode()

    return spell


def _text(folder: Path, resolved: Any) -> Text:
    loaded = _load_tokenizer(folder, resolved)
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = loaded.backend_tokenizer
        template = loaded.get_chat_template() if loaded.chat_template else None
    if loaded.clean_up_tokenization_spaces and type(tokenizer.model).__name__ != "BPE":
        raise ValueError(
            "the model's tokenizer_config.json has clean_up_tokenization_spaces, "
            "which generate does not apply"
        )
    tokenizer.no_truncation()
    tokenizer.no_padding()
    controls = frozenset(getattr(loaded, "chat_control_tokens", None) or ())
    return Text(tokenizer, _speller(tokenizer), template, loaded.special_tokens_map, controls)


def open_folder(folder: Path) -> Checkpoint:
    refuse_adapter(folder)
    config, resolved = read_config(folder / "config.json")
    stated, biased = read_json(folder / "config.json"), biased_modules(resolved)
    tensors = find_tensors(folder, stated, tied=resolved.tie_word_embeddings)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    check_tensors(config, shapes, lambda module: module.endswith(biased))
    return Checkpoint(
        config,
        _text(folder, resolved),
        _rules(folder, stated, config.vocabulary),
        shapes,
        {name: tensor.type for name, tensor in tensors.items()},
        lambda name, rows: tensors[name].read(rows),
    )

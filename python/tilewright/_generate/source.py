"""Finds a model's files."""

from pathlib import Path

from tilewright._generate.checkpoint import Checkpoint, config_from
from tilewright._generate.folder import OPTIONAL_FILES, open_folder, read_json, weight_files


def _fetch(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # Its errors have no common base across versions.
        cause = f"{type(error).__name__} for {name}"
        raise ValueError(f"'{model}' is no file, and could not be fetched ({cause})") from error


def _is_not_found(error: BaseException | None) -> bool:
    if error is None:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status == 404 or _is_not_found(error.__cause__)


def locate(model: str) -> Path:
    """A folder or a file; or on the hub, OWNER/NAME or OWNER/NAME/FILE.gguf."""
    if Path(model).exists():
        return Path(model)
    parts = model.split("/")
    is_file = model.endswith(".gguf")
    if model.startswith((".", "/", "~")) or (len(parts) < 3 if is_file else len(parts) > 2):
        raise ValueError(f"there is no file or folder '{model}'")

    if is_file:
        return _fetch("/".join(parts[:2]), "/".join(parts[2:]))

    # Each file by its name, as some mirrors of the hub do not list them.
    config = _fetch(model, "config.json")
    config_from(read_json(config))  # An unsupported model is refused before its weights come.
    # The weights come last. Once they are here, the rest is settled, and no network is needed.
    settled = any(config.parent.glob("*.safetensors"))
    for name in OPTIONAL_FILES:
        try:
            _fetch(model, name)
        except ValueError as error:
            if not (settled or _is_not_found(error)):
                raise
    for name in ("tokenizer.json", *weight_files(config.parent)):
        _fetch(model, name)
    return config.parent


def open_checkpoint(path: Path) -> Checkpoint:
    from tilewright._generate.gguf_file import open_gguf

    if path.suffix in (".safetensors", ".json"):
        raise ValueError(f"{path} is one file of a model; give its folder")
    try:
        return open_folder(path) if path.is_dir() else open_gguf(path)
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:  # A value of the wrong kind, which may be anywhere.
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

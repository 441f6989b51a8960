"""Finds a model's files."""

from collections.abc import Callable
from pathlib import Path

from tilewright._generate.checkpoint import Checkpoint, config_from
from tilewright._generate.folder import open_folder, read_json


def locate(model: str) -> Path:
    """A folder or a file; or on the hub, OWNER/NAME or OWNER/NAME/FILE.gguf."""
    if Path(model).exists():
        return Path(model)
    parts = model.split("/")
    is_file = model.endswith(".gguf")
    if model.startswith((".", "/", "~")) or (len(parts) < 3 if is_file else len(parts) > 2):
        raise ValueError(f"there is no file or folder '{model}'")

    import huggingface_hub as hub

    def fetched(download: Callable[..., str], *names: str, **options: object) -> Path:
        try:
            return Path(download(*names, **options))
        except Exception as error:  # Its errors have no common base across versions.
            cause = type(error).__name__
            raise ValueError(f"'{model}' is no file, and could not be fetched ({cause})") from None

    if is_file:
        return fetched(hub.hf_hub_download, "/".join(parts[:2]), "/".join(parts[2:]))
    # An unsupported model is refused before its weights are fetched.
    config_from(read_json(fetched(hub.hf_hub_download, model, "config.json")))
    wanted = ["*.json", "chat_template.jinja", "model*.safetensors"]
    return fetched(hub.snapshot_download, model, allow_patterns=wanted, ignore_patterns="*/*")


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

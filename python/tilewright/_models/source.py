"""Finds a model's files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tilewright._models import folder
from tilewright._models.checkpoint import Checkpoint
from tilewright._models.files import read_json
from tilewright._models.folder_tensors import weight_files


def _fetch(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # The hub's errors have no common base across versions.
        cause = f"{type(error).__name__} for {name}"
        raise ValueError(f"'{model}' is no file, and could not be fetched ({cause})") from error


def _status(error: BaseException | None) -> int | None:
    """Returns the hub's HTTP status, if the hub was reached."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or _status(error.__cause__)


def _fetch_folder(model: str) -> Path:
    """Fetches each file by name, because some mirrors of the hub do not list a model's files."""
    try:
        config = _fetch(model, "config.json")
    except ValueError as error:
        if _status(error) != 404:
            raise
        try:
            adapter = _fetch(model, folder.ADAPTER)
        except ValueError:
            raise error from None
        return adapter.parent  # Opening this folder reports that it is only an adapter.

    # The weights come last. Once they are here, the model also opens without a network.
    means_absent = (404, None) if any(config.parent.glob("*.safetensors")) else (404,)

    def fetch_if_there(name: str) -> bool:
        try:
            _fetch(model, name)
        except ValueError as error:
            if _status(error) not in means_absent:
                raise
            return False
        return True

    with ThreadPoolExecutor() as pool:
        optional = pool.map(fetch_if_there, folder.OPTIONAL_FILES)
        folder.read_config(config)  # An unsupported model is refused before its weights come.
        list(optional)
    folder.refuse_adapter(config.parent)
    _fetch(model, "tokenizer.json")
    for name in weight_files(config.parent, read_json(config), fetch_if_there):
        if not (config.parent / name).exists():
            _fetch(model, name)
    return config.parent


def locate(model: str) -> Path:
    """Finds a model from a local folder or file, or a hub's OWNER/NAME or OWNER/NAME/FILE.gguf."""
    if Path(model).exists():
        return Path(model)
    parts = model.split("/")
    is_file = model.endswith(".gguf")
    if model.startswith((".", "/", "~")) or (len(parts) < 3 if is_file else len(parts) > 2):
        raise ValueError(f"there is no file or folder '{model}'")
    return _fetch("/".join(parts[:2]), "/".join(parts[2:])) if is_file else _fetch_folder(model)


def open_checkpoint(path: Path) -> Checkpoint:
    if path.suffix in (".safetensors", ".json") and not path.is_dir():
        raise ValueError(f"{path} is one file of a model; give its folder")
    try:
        if path.is_dir():
            return folder.open_folder(path)
        from tilewright._models.gguf_file import open_gguf

        return open_gguf(path)
    except (ValueError, OSError, MemoryError, ImportError):
        raise
    except Exception as error:  # Any key may hold a value of the wrong type.
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None

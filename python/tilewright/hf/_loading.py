"""Loads a model and accelerates it. A quantised checkpoint goes straight into packed weights."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

import tilewright as tw
from tilewright._models.folder_tensors import weight_files
from tilewright.hf import _packed, _quantized, _replace
from tilewright.hf._accelerate import accelerate, accelerate_chosen
from tilewright.hf._choices import Choices, Weights
from tilewright.hf._parameter import Order, PackedParameter
from tilewright.hf._stored import gate_first
from tilewright.torch import threads

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
_TYPE_OPTIONS = ("dtype", "torch_dtype")


def from_pretrained(
    name: Any,
    weights: Weights = None,
    *,
    skip: str | Iterable[str] = (),
    keep_padding: bool = False,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model from a folder or a hub, and returns it accelerated.

    A checkpoint of GPTQ, AWQ, compressed-tensors, FP8 or MXFP4 keeps its format, and `weights`
    applies to its other layers. `model_class` is by default the checkpoint's own, and `options` go
    to that class's `from_pretrained`.
    """
    if options.get("output_loading_info"):
        raise TypeError("output_loading_info is not supported; this returns only the model")
    where = {key: options[key] for key in (*_HUB_OPTIONS, "subfolder") if key in options}
    known: dict[str, Any] = {
        key: options[key] for key in ("trust_remote_code", "gguf_file") if key in options
    }
    config, rest = options.get("config"), dict(options)
    if (Path(name) / "adapter_config.json").exists() and not (Path(name) / "config.json").exists():
        raise ValueError(
            f"{name} holds only an adapter. Load its base model, and then call "
            f"peft.PeftModel.from_pretrained(model, {str(name)!r})"
        )
    if not isinstance(config, transformers.PreTrainedConfig):
        # The options that the config has a field for are set in it. "auto" is no type.
        own = {key: one for key, one in options.items() if key not in ("config", *_TYPE_OPTIONS)}
        config, rest = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **own
        )
    if model_class is None:
        architecture = (config.architectures or [""])[0]
        model_class = getattr(transformers, architecture, transformers.AutoModelForCausalLM)
    if not getattr(config, "quantization_config", None):
        model = model_class.from_pretrained(name, **options)
        accelerate(model, weights, skip=skip, keep_padding=keep_padding)
        return model

    folder = Path(name)
    if not folder.is_dir():
        hub = {key: where[key] for key in _HUB_OPTIONS if key in where}
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], **hub))
    folder /= where.get("subfolder", "")
    used = (*where, *known, *_TYPE_OPTIONS, "config", "name_or_path")
    rest = {key: one for key, one in rest.items() if key not in used and not key.startswith("_")}
    dtype = next((options[key] for key in _TYPE_OPTIONS if options.get(key)), "auto")
    with torch.no_grad(), threads():
        model = _Loader(folder, config, model_class, weights, skip, known).load(dtype, rest)
    model.config.name_or_path = model.name_or_path = str(name)
    accelerate_chosen(model, Choices(model, weights, skip), keep_padding)
    return model


class _Source(NamedTuple):
    """A quantised module of the checkpoint."""

    name: str
    endings: list[str]
    key: str
    """The name that its weight would have in a checkpoint of floats."""


class _Loader:
    """transformers loads the floats, and an empty stand-in for each weight that is packed."""

    def __init__(
        self,
        folder: Path,
        config: Any,
        model_class: Any,
        weights: Weights,
        skip: Any,
        known: Mapping[str, Any],
    ) -> None:
        given = config.quantization_config
        self._quantization = dict(given if isinstance(given, Mapping) else given.to_dict())
        method = getattr(name := self._quantization.get("quant_method"), "value", name)
        if method not in _quantized.METHODS:
            raise ValueError(
                f"{folder} is quantised by {method}; it must be one of "
                + ", ".join(_quantized.METHODS)
            )
        self._method, self._folder = _quantized.METHODS[method], folder
        self._config = type(config).from_dict(
            {key: one for key, one in config.to_dict().items() if key != "quantization_config"}
        )
        with torch.device("meta"):
            make = getattr(model_class, "from_config", None)
            self._skeleton = make(self._config, **known) if make else model_class(self._config)
        self._modules = dict(self._skeleton.named_modules())
        self._choices = Choices(self._skeleton, weights, skip)
        self._files: dict[str, Any] = {}
        if not any(folder.glob("*.safetensors")):
            raise ValueError(f"{folder} has no safetensors files, which a quantised model needs")
        for part in weight_files(folder, {}, lambda name: (folder / name).exists()):
            try:
                file = safe_open(folder / part, "pt")
            except SafetensorError as error:
                raise ValueError(f"{folder / part} is cut off or damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def load(self, dtype: Any, options: dict[str, Any]) -> Any:
        dtype = (self._config.dtype or torch.float32) if dtype == "auto" else dtype
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        state, packed = {}, {}
        for target, sources in self._by_target().items():
            order = self._order_of(target, sources)
            if order is None:
                for source in (one for _, one in sources):
                    state[source.key] = self._floats(source, target).to(dtype)
                continue
            packed[target] = PackedParameter.of_packed(self._joined(sources, order), order, dtype)
            if packed[target].shape != (shape := self._skeleton.get_parameter(target).shape):
                raise ValueError(
                    f"{target} has shape {list(packed[target].shape)}; "
                    f"the config needs {list(shape)}"
                )
            state[target] = torch.zeros((), dtype=dtype).expand(shape)
        for name, file in self._files.items():
            if not name.endswith(_quantized.UNUSED):
                state[name] = tensor = file.get_tensor(name)
                if name.endswith(".weight") and tensor.itemsize == 1:
                    raise ValueError(
                        f"{name} is {tensor.dtype}, and the checkpoint lacks its scales"
                    )

        model, found = type(self._skeleton).from_pretrained(
            None,
            config=self._config,
            state_dict=state,
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
        # A new head may begin at random. A layer that has other tensors may not.
        unused = {key.rpartition(".")[0] for key in found["unexpected_keys"]}
        if lost := [key for key in found["missing_keys"] if key.rpartition(".")[0] in unused]:
            raise ValueError(f"{self._folder} lacks {min(lost)}, or a tensor of its quantised form")
        for target, parameter in packed.items():
            owner, _, attribute = target.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
        if model.can_generate() and (self._folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(self._folder)
        return model

    def _sources(self) -> Iterator[_Source]:
        markers, others, _ = self._method
        names = (
            one.removesuffix(end) for one in self._files for end in markers if one.endswith(end)
        )
        for name in dict.fromkeys(names):
            endings = [end for end in (*markers, *others) if name + end in self._files]
            yield _Source(name, endings, name if endings[0].startswith("_") else f"{name}.weight")

    def _by_target(self) -> dict[str, list[tuple[int | None, _Source]]]:
        """Groups the sources by the parameter that they make, with any place among its parts."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, rename_source_key

        changes = get_model_conversion_mapping(self._skeleton)
        mergers = [one for one in changes if isinstance(one, WeightConverter)]
        renamings = [one for one in changes if not isinstance(one, WeightConverter)]
        places = {
            pattern: place for one in mergers for place, pattern in enumerate(one.source_patterns)
        }
        names, prefix = self._skeleton.state_dict(), self._skeleton.base_model_prefix
        targets = defaultdict(list)
        for source in self._sources():
            target, pattern = rename_source_key(source.key, renamings, mergers, prefix, names)
            targets[target].append((places.get(pattern), source))
        return targets

    def _order_of(self, target: str, sources: list[tuple[int | None, _Source]]) -> Order | None:
        """Returns how the parameter holds packed weights, or None if it must have floats."""
        name, _, attribute = target.rpartition(".")
        module: Any = self._modules.get(name)
        if module is None or attribute not in module._parameters or self._choices.skips(name):
            return None
        place, source = sources[0]
        if experts := _replace.experts_mixin(module):
            is_known = (
                place is None
                if experts is _packed.GptOssExperts
                else _expert_of(source) is not None
            )
            return (
                dict(zip(_packed.EXPERT_WEIGHTS, experts.orders, strict=True)).get(attribute)
                if is_known
                else None
            )
        if place is not None or _replace.why_weight_stays(self._skeleton, name):
            return None
        return (
            "rows" if type(module) is nn.Linear else "columns" if type(module) is Conv1D else None
        )

    def _joined(self, sources: list[tuple[int | None, _Source]], order: Order) -> Any:
        if sources[0][0] is None:
            return self._pack(sources[0][1], is_interleaved=order == "interleaved")
        experts = defaultdict(list)
        for _, source in sorted(sources, key=lambda pair: (_expert_of(pair[1]), pair[0])):
            experts[_expert_of(source)].append(source)
        return tw.PackedExperts(
            _quantized.join_rows([*map(self._pack, own)]) if own[1:] else self._pack(own[0])
            for own in experts.values()
        )

    def _floats(self, source: _Source, target: str) -> Any:
        values = torch.from_numpy(self._pack(source).dequantize())
        owner = self._modules.get(target.rpartition(".")[0])
        return values.mT if values.ndim == 3 or isinstance(owner, Conv1D) else values

    def _pack(self, source: _Source, is_interleaved: bool = False) -> Any:
        """Packs a source, and takes its tensors off the list of those that are still to load."""
        tensors = {
            end: self._files.pop(source.name + end).get_tensor(source.name + end)
            for end in source.endings
        }
        if is_interleaved:
            tensors = {end: gate_first(one) for end, one in tensors.items()}
        try:
            return self._method.pack(tensors, self._quantization)
        except KeyError as error:
            raise ValueError(
                f"{source.name} cannot be loaded: the checkpoint lacks its {error}"
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source.name} cannot be loaded: {error}") from None


def _expert_of(source: _Source) -> int | None:
    found = re.search(r"\.experts\.(\d+)\.", source.key)
    return int(found[1]) if found else None

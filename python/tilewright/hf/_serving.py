"""The loader with which `transformers serve` gets accelerated models."""

from typing import Any, ClassVar

from transformers import AutoConfig
from transformers.cli.serving import model_manager

from tilewright.hf import accelerate, from_pretrained


class AcceleratingLoader(model_manager.ModelLoader):  # type: ignore[misc]
    """The server pickles its loader to each model's process, so this class must be importable."""

    chosen_weights: ClassVar[str | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weights = self.chosen_weights

    def _load_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        name, revision, gguf_file = model_manager.parse_model_id(model_id)
        where = {"revision": revision, "trust_remote_code": self.trust_remote_code}
        config = None if gguf_file else AutoConfig.from_pretrained(name, **where)
        if getattr(config, "quantization_config", None):
            return from_pretrained(name, self.weights, dtype=self.dtype, **where)
        model = super()._load_model(model_id, *args, **kwargs)
        accelerate(model, self.weights)
        return model


def accelerate_served_models(weights: str | None) -> None:
    AcceleratingLoader.chosen_weights = weights
    model_manager.ModelLoader = AcceleratingLoader

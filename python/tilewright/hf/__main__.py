"""`python -m tilewright.hf serve ...` is `transformers serve ...`, with accelerated models."""

import argparse
import functools
import sys
from typing import Any

from transformers import AutoConfig

from tilewright.hf import accelerate, from_pretrained
from tilewright.hf._choices import check_format


def _accelerate_served_models(weights: str | None) -> None:
    from transformers.cli.serving.model_manager import ModelManager, parse_model_id

    stock = ModelManager._load_model

    @functools.wraps(stock)
    def load(manager: Any, model_id: str, *args: Any, **kwargs: Any) -> Any:
        name, revision, gguf_file = parse_model_id(model_id)
        where = {"revision": revision, "trust_remote_code": manager.trust_remote_code}
        config = None if gguf_file else AutoConfig.from_pretrained(name, **where)
        if getattr(config, "quantization_config", None):
            return from_pretrained(name, weights, dtype=manager.dtype, **where)
        model = stock(manager, model_id, *args, **kwargs)
        accelerate(model, weights)
        return model

    ModelManager._load_model = load


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tilewright.hf",
        description="Runs `transformers serve` on Tilewright. Other arguments go to that command.",
        allow_abbrev=False,
    )
    parser.add_argument("command", choices=["serve"])
    parser.add_argument(
        "--weights", metavar="FORMAT", help="a format for the weights, such as q8_0"
    )
    options, rest = parser.parse_known_args()
    try:
        check_format(options.weights)
    except ValueError as error:
        parser.error(str(error))
    _accelerate_served_models(options.weights)

    from transformers.cli.transformers import main as transformers_main

    sys.argv[1:] = [options.command, *rest]
    transformers_main()


if __name__ == "__main__":
    main()

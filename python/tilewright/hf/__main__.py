"""`python -m tilewright.hf serve ...` is `transformers serve ...`, with accelerated models."""

import argparse
import sys

from transformers.cli.transformers import main as transformers_main

from tilewright.hf._choices import check_format
from tilewright.hf._serving import accelerate_served_models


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
    accelerate_served_models(options.weights)
    sys.argv[1:] = [options.command, *rest]
    transformers_main()


if __name__ == "__main__":
    main()

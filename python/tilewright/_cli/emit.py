import argparse
from pathlib import Path

from tilewright import aicore
from tilewright._cli import chip_arguments
from tilewright._cli.output import print_json

JOB = "write a product's kernel for an Ascend chip as PTO, with the host's side"
EXAMPLE = "tilewright emit 512x2048x1280 --schedule stream_k -o product"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    chip_arguments.declare(parser)


def run(options: argparse.Namespace) -> None:
    if options.operator is not None:
        raise ValueError(f"{options.operator} cannot be emitted; only plain products can")
    product = aicore.emit(
        *chip_arguments.shape_of(options), **chip_arguments.given_for(aicore.emit, options)
    )
    product.write(options.output)
    files = [str(Path(options.output, name)) for name in product.files]
    if options.json:
        print_json({"files": files, "options": chip_arguments.that_are_set(product.options)})
        return
    print(f"A kernel for {product.options.chip}, which has never run on a device")
    print(f"Kernel   {chip_arguments.kernel_of(product.options)}")
    print(f"Tiles    {chip_arguments.tiles_of(product.options)}")
    print(f"Wrote    {', '.join(files)}")

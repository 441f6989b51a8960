import argparse
from pathlib import Path

from tilewright import aicore
from tilewright._cli import chip_arguments
from tilewright._cli.output import print_json

JOB = "write a product or attention for an Ascend chip as PTO, with the host's side"
EXAMPLE = "tilewright emit 512x2048x1280 --schedule stream_k -o product"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER")
    chip_arguments.declare(parser)


def _emit(options: argparse.Namespace) -> aicore.DeviceProduct | aicore.DeviceAttention:
    if options.operator == "attention":
        return chip_arguments.call_for_attention(aicore.emit_attention, options)
    if options.operator is not None:
        raise ValueError(f"{options.operator} cannot be emitted; products and attention can")
    given = chip_arguments.given_for(aicore.emit, options)
    return aicore.emit(*chip_arguments.shape_of(options), **given)


def run(options: argparse.Namespace) -> None:
    emitted = _emit(options)
    emitted.write(options.output)
    files = [str(Path(options.output, name)) for name in emitted.files]
    if options.json:
        print_json({"files": files, "options": chip_arguments.that_are_set(emitted.options)})
        return
    print(f"A kernel for {emitted.options.chip}, which has never run on a device")
    if emitted.options.l0_tile:
        print(f"Kernel   {chip_arguments.kernel_of(emitted.options)}")
        print(f"Tiles    {chip_arguments.tiles_of(emitted.options)}")
    print(f"Wrote    {', '.join(files)}")

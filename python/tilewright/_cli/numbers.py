"""The numbers that commands take. Importing it costs nothing, unlike the other arguments."""

import argparse


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' must be a whole number from 1")
    return int(text)

"""Keeps a user's text from becoming control tokens, which would let it forge a turn of the chat.

The template is rendered a second time, with stand-ins for the user's characters that could begin a
control token. Every control token in that text is the template's own. If the real text has others,
it is encoded by a copy of the tokenizer that knows only the template's, under private names. So the
typed ones are cut into pieces with the text around them, as any other characters are.

A template may test or rewrite the characters that were replaced. So a rendering with stand-ins is
used only if it differs from the real one in nothing else.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from tokenizers import Tokenizer

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


def encode_as_typed(
    tokenizer: Any,
    controls: Collection[int],
    render: Callable[[Mapping[str, str]], str],
    turns: Mapping[str, str],
    *,
    framed: bool,
) -> list[int]:
    """Encodes `render(turns)`. `framed` adds the tokenizer's own start and end tokens."""
    text = render(turns)
    spellings = {number: tokenizer.id_to_token(number) for number in controls}
    used = {*text, *"".join(turns.values())}
    unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
    mark = next(unused)
    stand_ins = {ord(first): next(unused) for first in {one[0] for one in spellings.values()}}
    originals = {ord(stand_in): code for code, stand_in in stand_ins.items()}
    # A normaliser can turn other characters into a control token, so check the real text too.
    found = [
        one for one in tokenizer.encode(text, add_special_tokens=False).ids if one in spellings
    ]
    whole = "|".join(map(re.escape, spellings.values()))
    # First replace every character that could begin a control token, then only those that do.
    for typed in (".+", whole):
        masked = render(
            {
                role: re.sub(typed, lambda part: part[0].translate(stand_ins), said, flags=re.S)
                for role, said in turns.items()
            }
        )
        own = list(_find(tokenizer, spellings, masked))
        if [number for number, _ in own] == found:
            return list(tokenizer.encode(text, add_special_tokens=framed).ids)
        if masked.translate(originals) == text:
            names = {number: f"{mark}{number}{mark}" for number in controls}
            for number, start in reversed(own):
                masked = masked[:start] + names[number] + masked[start + len(spellings[number]) :]
            return list(_encode_renamed(tokenizer, names, masked.translate(originals), framed))
    raise ValueError(
        "the prompt has a control token in it, which the model's chat template does not leave as "
        "it is; remove it, or give --raw and write the whole chat"
    )


def _find(tokenizer: Any, spellings: Mapping[int, str], text: str) -> Iterator[tuple[int, int]]:
    """Each control token that the tokenizer finds spelled out in the text, and where it starts."""
    encoding = tokenizer.encode(text, add_special_tokens=False)
    for number, span in zip(encoding.ids, encoding.offsets, strict=True):
        if number in spellings and (start := text.find(spellings[number], *span)) >= 0:
            yield number, start


def _encode_renamed(
    tokenizer: Any, names: Mapping[int, str], text: str, framed: bool
) -> Iterator[int]:
    described = json.loads(tokenizer.to_str())
    for token in described["added_tokens"]:
        token["content"] = names.get(token["id"], token["content"])
    renamed = Tokenizer.from_str(json.dumps(described))
    numbers = {name: number for number, name in names.items()}
    model = described["model"]  # Its unknown token also stands for a character that it lacks.
    unknown = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))

    encoding = renamed.encode(text, add_special_tokens=framed)
    for number, is_frame, (start, end) in zip(
        encoding.ids, encoding.special_tokens_mask, encoding.offsets, strict=True
    ):
        if is_frame:
            yield number
        elif (piece := renamed.id_to_token(number)) in numbers:
            yield numbers[piece]
        elif (original := tokenizer.token_to_id(piece)) in names and (
            original != unknown or piece in text[start:end]
        ):
            # The vocabulary's own merges have made a control token, so it is spelled out.
            yield from (part.id for one in piece for part in tokenizer.model.tokenize(one))
        else:
            yield original

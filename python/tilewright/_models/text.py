"""Converts a prompt to tokens, and tokens back to text."""

import codecs
import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright._models.control_tokens import encode_as_typed

NO_PIECE = "for a character that has no piece"
"""Used as a tokenizer's unknown token, so that a character without a piece is an error."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def byte_level_bytes(piece: str) -> bytes:
    """Undoes byte-level BPE's spelling of bytes as visible characters. Others stay as they are."""
    return b"".join(
        bytes([_BYTE_OF[one]]) if one in _BYTE_OF else one.encode(errors="surrogateescape")
        for one in piece
    )


def fallback_byte(piece: str) -> bytes | None:
    """The byte that a piece such as <0x0A> stands for."""
    found = re.fullmatch("<0x([0-9A-Fa-f]{2})>", piece)
    return bytes.fromhex(found[1]) if found else None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers, whose warnings concern its own models and quote files unescaped."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@dataclass(frozen=True)
class Text:
    tokenizer: Any
    """A tokenizer from the `tokenizers` library."""

    spell: Callable[[int, bool], bytes]
    """A token's bytes, given whether it begins the text. A control token has none."""

    chat_template: str | None
    specials: Mapping[str, str]
    """The special tokens that the template can use, such as bos_token."""

    controls: frozenset[str] = frozenset()
    """Added tokens that count as control tokens, though they are not marked as special."""

    chat_frame: tuple[str, str] = ("", "")
    """The start and end tokens that go around a chat, if its template leaves them out."""

    def encode(self, prompt: str, *, raw: bool = False, system: str | None = None) -> list[int]:
        """Encodes a prompt.

        Unless it is `raw`, the template is applied and typed control tokens are treated as plain
        text.
        """
        turns = {
            role: said for role, said in (("system", system), ("user", prompt)) if said is not None
        }
        for role, said in turns.items():
            if found := re.search("[\ud800-\udfff]", said):
                name = "a prompt" if role == "user" else "the system prompt"
                raise ValueError(f"{name} is not valid UTF-8 after {found.start()} characters")
        chat = not raw and self.chat_template is not None
        if system is not None and not chat:
            raise ValueError("a system prompt needs the chat template, and none is in use")
        try:
            if raw:
                return list(self.tokenizer.encode(prompt).ids)
            if chat:
                self._check_template_keeps(turns)
            render = self._as_chat if chat else lambda turns: turns["user"]
            return encode_as_typed(
                self.tokenizer,
                self._control_ids(turns if chat else ()),
                render,
                turns,
                framed=any(self.chat_frame) or not chat,
            )
        except ValueError:
            raise
        except Exception as error:  # The tokenizer raises no narrower kind.
            cause = "it has no piece for one of its characters" if NO_PIECE in str(error) else error
            raise ValueError(f"the model's tokenizer cannot encode a prompt: {cause}") from None

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text that each token completes. Invalid bytes become U+FFFD."""
        decoder, first = codecs.getincrementaldecoder("utf-8")("replace"), True
        for token in tokens:
            yield decoder.decode(self.spell(token, first))
            first = first and not self.spell(token, False)
        yield decoder.decode(b"", final=True)

    def decode(self, tokens: Iterable[int]) -> str:
        return "".join(self.stream(tokens))

    def _check_template_keeps(self, roles: Iterable[str]) -> None:
        turns = dict.fromkeys(roles, "0")
        for role in turns:
            if self._as_chat(turns | {role: "1"}) == self._as_chat(turns):
                name = "the prompt" if role == "user" else "the system prompt"
                raise ValueError(f"the model's chat template leaves out {name}; --raw skips it")

    def _control_ids(self, roles: Iterable[str]) -> set[int]:
        """The special tokens, and the other added ones that the template tests for or writes."""
        written = self.chat_template or ""
        if roles:  # A template may put a token together from parts.
            written += self._as_chat(dict.fromkeys(roles, "0"))
        return {
            number
            for number, token in self.tokenizer.get_added_tokens_decoder().items()
            if not token.content.isspace()
            and (token.special or token.content in self.controls or token.content in written)
        }

    def _as_chat(self, turns: Mapping[str, str]) -> str:
        messages = [{"role": role, "content": said} for role, said in turns.items()]
        with quietly():
            # The template comes with the model, so it is rendered in Jinja's sandbox.
            from transformers.utils.chat_template_utils import render_jinja_template

            try:
                (chat,), _ = render_jinja_template(
                    conversations=[messages],
                    chat_template=self.chat_template,
                    add_generation_prompt=True,
                    **self.specials,
                )
            except Exception as error:  # A template is a program, and may raise anything.
                raise ValueError(
                    f"the model's chat template failed, which --raw skips: {error}"
                ) from None
        start, end = self.chat_frame  # The tokenizer adds them.
        return str(chat).removeprefix(start).removesuffix(end)

"""From a prompt to tokens, and back."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2.sandbox
from tokenizers.decoders import DecodeStream


@dataclass(frozen=True)
class Text:
    tokenizer: Any
    stops: frozenset[int]
    chat_template: str | None
    specials: dict[str, str]
    """Such as bos_token, for the template."""

    def encode(self, prompt: str, *, chat: bool = True, system: str | None = None) -> list[int]:
        try:
            (prompt + (system or "")).encode()
        except UnicodeEncodeError:
            raise ValueError("a prompt is not valid UTF-8") from None
        chat = chat and self.chat_template is not None
        if system is not None and not chat:
            raise ValueError("a system prompt needs the chat template, and none is in use")
        text = self._as_chat(prompt, system) if chat else prompt
        return list(self.tokenizer.encode(text, add_special_tokens=not chat).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens))

    def stream(self) -> Callable[[int], str]:
        """Gives the text that each further token completes."""
        state = DecodeStream(skip_special_tokens=True)
        return lambda token: state.step(self.tokenizer, token) or ""

    def _as_chat(self, prompt: str, system: str | None) -> str:
        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        turns = {"system": system, "user": prompt}
        messages = [
            {"role": role, "content": said} for role, said in turns.items() if said is not None
        ]
        # The template comes with the model, and is not trusted.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = json.dumps
        sandbox.globals |= {
            "raise_exception": refuse,
            "strftime_now": time.strftime,
            **self.specials,
        }
        try:
            # transformers' own tag only marks the answers, for training.
            plain = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", self.chat_template or "")
            template = sandbox.from_string(re.sub(r"(\{%-?\s*end)generation\b", r"\1if", plain))
            return str(template.render(messages=messages, add_generation_prompt=True))
        except Exception as error:  # It is a program.
            raise ValueError(
                f"the model's chat template failed, which --raw skips: {error}"
            ) from None

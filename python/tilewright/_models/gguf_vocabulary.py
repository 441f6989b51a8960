"""The tokens of a GGUF file: their kinds, and which of them end an answer.

Files often leave the end of a turn unmarked, so llama.cpp also knows such tokens by their text. The
spellings below are the ones that it knows.
"""

from dataclasses import dataclass

from gguf import TokenType

from tilewright._models.settings import Settings

_ENDS = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<turn|>", "<|tool_response>"),
    *("<|end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|eot|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<｜end▁of▁sentence｜>"),
)

# The tokens for filling in code, where the file does not give their numbers.
_FILLING = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
        *("<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
        *("<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
        *("<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}

_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_OLDER_ROLES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_OTHER_ROLES = ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "cls", "mask")
_DEFAULT_ROLES = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}

# These mark the parts of an answer in the Harmony format, and are always shown.
_SHOWN = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[str]
    """Each token's text. Bytes that are not valid UTF-8 appear as surrogate escapes."""

    kinds: list[int]
    roles: dict[str, int]
    """The special tokens' ids, by the role that their key names, such as bos."""

    stops: frozenset[int]


def read_vocabulary(values: Settings, model: str) -> Vocabulary:
    pieces = values.checked(
        "tokenizer.ggml.tokens", None, lambda one: isinstance(one, list), "strings"
    )
    numbers = {piece: number for number, piece in enumerate(pieces)}
    kinds = list(for_each_token(values, "token_type", len(pieces), TokenType.NORMAL))

    # An id beyond the vocabulary is ignored.
    roles = {role: one for role, one in _DEFAULT_ROLES[model].items() if one < len(pieces)}
    for name in (*_OTHER_ROLES, *_FILLING, *_OLDER_ROLES):
        if (number := values.count(f"tokenizer.ggml.{name}_token_id", len(pieces))) < len(pieces):
            roles[_OLDER_ROLES.get(name, name)] = number
    for role, spellings in _FILLING.items():
        found = [numbers[one] for one in spellings if one in numbers]
        if role not in roles and found:
            roles[role], kinds[found[0]] = found[0], TokenType.CONTROL

    ends = {piece: numbers[piece] for piece in _ENDS if piece in numbers}
    stops = {*ends.values(), *(roles[role] for role in _ENDING_ROLES if role in roles)}
    for number in ends.values():
        kinds[number] = TokenType.CONTROL
    for piece in numbers.keys() & _SHOWN:
        kinds[numbers[piece]] = TokenType.USER_DEFINED

    # In Harmony, <|end|> ends only a part of the answer. Some other vocabularies have </s> as HTML.
    calls, returns = {"<|call|>", "<|calls|>"}, {"<|return|>", "<|flush|>"}
    if "<|end|>" in ends and ends.keys() & calls and ends.keys() & returns:
        stops.discard(ends["<|end|>"])
        kinds[ends["<|end|>"]] = TokenType.USER_DEFINED
    if "</s>" in ends and (
        "<|tool_response>" in ends
        or '<rfl:parameter name="' in numbers
        or numbers.get("<|plamo:eos|>") in stops
    ):
        stops.discard(ends["</s>"])
        kinds[ends["</s>"]] = TokenType.NORMAL
    return Vocabulary(pieces, kinds, roles, frozenset(stops))


def for_each_token(values: Settings, name: str, count: int, default: int) -> tuple[int, ...]:
    def is_valid(value: object) -> bool:
        return isinstance(value, tuple) and len(value) >= count

    kind = f"a number for each of the {count} tokens"
    return tuple(
        values.checked(f"tokenizer.ggml.{name}", (default,) * count, is_valid, kind)[:count]
    )

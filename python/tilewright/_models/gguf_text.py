"""The tokenizer that a GGUF file describes, which cuts text as llama.cpp's does."""

import re
from collections.abc import Callable
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors
from tokenizers import pre_tokenizers as splits

from tilewright._models.gguf_vocabulary import Vocabulary, for_each_token, read_vocabulary
from tilewright._models.settings import Settings
from tilewright._models.text import NO_PIECE, Text, byte_level_bytes, fallback_byte

# llama.cpp reads these only for other kinds of tokenizer, or not for the tokens of an answer.
HARMLESS_KEYS = (
    *("tokenizer.ggml.token_type_count", "tokenizer.ggml.add_sep_token", "tokenizer.ggml.pre"),
    *("tokenizer.ggml.scores", "tokenizer.ggml.merges", "tokenizer.ggml.add_space_prefix"),
    *("tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.precompiled_charsmap"),
    *("tokenizer.ggml.clean_spaces", "tokenizer.ggml.normalizer.*", "tokenizer.huggingface.json"),
    *("tokenizer.chat_templates", "tokenizer.chat_template.*"),
)

# The names of Llama 3's tokenizer. It also begins a text with its start token, and takes a word
# that is in the vocabulary whole, whatever the merges say.
_LLAMA_3 = (
    "llama3",
    "llama-v3",
    "llama-bpe",
    "falcon3",
    "falcon-h1",
    "midm-2.0",
    "jina-v5-nano",
    "lfm2",
)
_GLM_4 = ("glm4", "glm5")

# llama.cpp's names for each way to cut text into words.
_PRE_TOKENIZERS = {
    "GPT-2": (
        *("gpt-2", "phi-2", "jina-es", "jina-de", "jina-v1-en", "jina-v2-es", "jina-v2-de"),
        *("jina-v2-code", "roberta-bpe", "gigachat", "a.x-4.0", "mellum", "modern-bert", "exaone4"),
        *("mpt", "olmo", "jais", "trillion", "granite-docling"),
    ),
    "SmolLM": (
        *("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        "mellum2",
    ),
    "Llama 3": (*_LLAMA_3, *_GLM_4, "dbrx", "smaug-bpe", "chatglm-bpe"),
    "Qwen": (
        *("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "domyn-edge", "megrez", "stablelm2"),
        *("hunyuan", "solar-open", "grok-2"),
    ),
}

# How Llama 3 and Qwen cut text into words; they differ in the digits that a word may have.
_WORDS = (
    r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "\n"  # Jinja drops a template's last newline.
)

_TEMPLATE_NAMES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "cls": "cls_token",
    "mask": "mask_token",
}


def _byte_pairs(numbers: dict[str, int], values: Settings) -> Any:
    def words(digits: str) -> list[Any]:
        split = splits.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
        return [split, splits.ByteLevel(add_prefix_space=False, use_regex=False)]

    plain = splits.ByteLevel(add_prefix_space=False)
    steps = {
        "GPT-2": [plain],
        "SmolLM": [splits.Digits(individual_digits=True), plain],
        "Llama 3": words("{1,3}"),
        "Qwen": words(""),
    }
    name = values.get("tokenizer.ggml.pre")
    family = next((family for family, names in _PRE_TOKENIZERS.items() if name in names), None)
    if family is None:
        found = "not named in tokenizer.ggml.pre" if name is None else f"'{name}'"
        raise ValueError(
            f"the model's pre-tokenizer is {found}; it must be that of {', '.join(_PRE_TOKENIZERS)}"
        )
    values.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")
    merges = values.checked(
        "tokenizer.ggml.merges", None, lambda one: isinstance(one, list), "strings"
    )
    pairs = [tuple(merge.split(" ")) for merge in dict.fromkeys(merges)]
    tokenizer = Tokenizer(models.BPE(numbers, pairs, ignore_merges=name in _LLAMA_3 + _GLM_4))
    tokenizer.pre_tokenizer = splits.Sequence(steps[family])
    return tokenizer


def _sentence_pieces(numbers: dict[str, int], values: Settings) -> Any:
    """Builds a SentencePiece tokenizer, for which the file lists no merges.

    Any two pieces that spell a third are merged, starting with the best score.
    """
    scores = for_each_token(values, "scores", max(numbers.values()) + 1, 0)
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(numbers, key=lambda piece: -scores[numbers[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in numbers and piece[cut:] in numbers
    ]
    tokenizer = Tokenizer(models.BPE(numbers, merges, byte_fallback=True, unk_token=NO_PIECE))
    values.get("tokenizer.ggml.metaspace.prepend_scheme")  # Only the next key counts here.
    prefixed = values.flag("tokenizer.ggml.add_space_prefix", True)
    prefix = [normalizers.Prepend("▁")] if prefixed else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return tokenizer


def _add_whole_tokens(tokenizer: Any, vocabulary: Vocabulary, name: str) -> None:
    """Adds the tokens that are matched before a text is split. Phi-3's absorb trailing spaces."""
    is_phi_3 = re.search("phi-?3", name.lower()) is not None
    specials = TokenType.CONTROL, TokenType.UNKNOWN
    whole = {
        tokenizer.id_to_token(number): kind in specials
        for number, kind in enumerate(vocabulary.kinds)
        if kind in specials or kind == TokenType.USER_DEFINED
    }
    whole.pop(None, None)  # A piece that appears twice keeps only its last id.
    tokenizer.add_tokens(
        [
            AddedToken(
                piece,
                special=special,
                normalized=False,
                rstrip=is_phi_3 and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for piece, special in whole.items()
        ]
    )


def _speller(vocabulary: Vocabulary, model: str) -> Callable[[int, bool], bytes]:
    def spell(token: int, first: bool) -> bytes:
        kind = vocabulary.kinds[token] if token < len(vocabulary.kinds) else TokenType.UNUSED
        if kind not in (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE):
            return b""
        piece = vocabulary.pieces[token]
        if kind == TokenType.NORMAL and model == "gpt2":
            return byte_level_bytes(piece)
        if kind == TokenType.BYTE and (byte := fallback_byte(piece)):
            return byte
        spaced = piece.replace("▁", " ") if kind == TokenType.NORMAL else piece
        return spaced.encode(errors="surrogateescape")

    return spell


def text_of(values: Settings) -> tuple[Text, frozenset[int]]:
    """Returns the file's tokenizer and the tokens that end an answer."""
    model, makers = (
        values.get("tokenizer.ggml.model"),
        {"gpt2": _byte_pairs, "llama": _sentence_pieces},
    )
    if model not in makers:
        raise ValueError(f"the model's tokenizer is '{model}'; it must be gpt2 or llama")
    vocabulary = read_vocabulary(values, model)
    # No text spells a piece that is empty or invalid UTF-8, so each gets a unique placeholder.
    broken = re.compile("[\ud800-\udfff]|^\\Z").search
    pieces = [f"[piece {n}]" if broken(one) else one for n, one in enumerate(vocabulary.pieces)]
    tokenizer = makers[model]({piece: number for number, piece in enumerate(pieces)}, values)
    _add_whole_tokens(tokenizer, vocabulary, str(values.get("general.name")))

    roles, usual = (
        vocabulary.roles,
        model == "llama" or values.get("tokenizer.ggml.pre") in _LLAMA_3,
    )
    adds = {
        "bos": values.flag("tokenizer.ggml.add_bos_token", usual) and "bos" in roles,
        "eos": values.flag("tokenizer.ggml.add_eos_token") and "eos" in roles,
    }
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["bos"] * adds["bos"] + ["$A"] + ["eos"] * adds["eos"],
        special_tokens=[(role, roles[role]) for role, added in adds.items() if added],
    )

    template = values.get("tokenizer.chat_template")
    if template in (None, "", "chatml"):
        template = values.get("tokenizer.chat_template.tool_use") or (template and _CHATML) or None
    specials = {
        name: pieces[roles[role]] for role, name in _TEMPLATE_NAMES.items() if role in roles
    }
    start, end = (pieces[roles[role]] if added else "" for role, added in adds.items())
    text = Text(tokenizer, _speller(vocabulary, model), template, specials, chat_frame=(start, end))
    return text, vocabulary.stops

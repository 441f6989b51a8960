"""The tokenizer that a GGUF file describes."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splits

from tilewright._generate.text import Text

_CONTROL, _USER_DEFINED = 3, 4

# How Llama 3 and Qwen cut text into words; they differ in the digits that a word may have.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _byte_pairs(vocabulary: dict[str, int], own: dict[str, Any]) -> Any:
    def words(digits: str) -> list[Any]:
        split = splits.Split(Regex(_WORDS.replace("DIGITS", digits)), "isolated")
        return [split, splits.ByteLevel(add_prefix_space=False, use_regex=False)]

    plain = splits.ByteLevel(add_prefix_space=False)
    kinds = {
        "gpt-2": [plain],
        "smollm": [splits.Digits(individual_digits=True), plain],
        "llama-bpe": words("{1,3}"),
        "qwen2": words(""),
    }
    kind = own.get("pre")
    if kind not in kinds:
        raise ValueError(
            f"the model's pre-tokenizer is '{kind}'; it must be one of {', '.join(kinds)}"
        )
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splits.Sequence(kinds[kind]), decoders.ByteLevel()
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentence_pieces(vocabulary: dict[str, int], own: dict[str, Any]) -> Any:
    """The file has no merges: any two pieces merge into a third, the best-scored first."""
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -own["scores"][vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if own.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return tokenizer


def text_of(values: dict[str, Any]) -> Text:
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in values.items()}
    makers = {"gpt2": _byte_pairs, "llama": _sentence_pieces}
    if own.get("model") not in makers:
        raise ValueError(f"the model's tokenizer is '{own.get('model')}'; it must be gpt2 or llama")
    pieces = own["tokens"]
    tokenizer = makers[own["model"]]({piece: number for number, piece in enumerate(pieces)}, own)
    tokenizer.add_tokens(
        [
            AddedToken(piece, special=kind == _CONTROL, normalized=False)
            for piece, kind in zip(pieces, own["token_type"], strict=True)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    ids = {name: own[key] for name in ("bos", "eos", "eot") if (key := f"{name}_token_id") in own}
    if "bos" in ids and own.get(
        "add_bos_token", own["model"] == "llama" or own["pre"] == "llama-bpe"
    ):
        tokenizer.post_processor = processors.TemplateProcessing(
            single="first $A", special_tokens=[("first", ids["bos"])]
        )
    specials = {f"{name}_token": pieces[number] for name, number in ids.items()}
    stops = frozenset(number for name, number in ids.items() if name != "bos")
    return Text(tokenizer, stops, values.get("tokenizer.chat_template"), specials)

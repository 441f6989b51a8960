"""A GGUF file means to `generate` what it means to llama.cpp, or it is refused by name."""

import json

import gguf
import numpy as np
import pytest
import small_gguf
from checkpoints import gguf_bytes
from generating import PASSAGE
from small_gguf import BYTE, CONTROL, NORMAL, SIZE, UNKNOWN, UNUSED, USER_DEFINED

from tilewright._models import gguf_text, source
from tilewright._models.settings import Settings

KINDS = [UNKNOWN, CONTROL, CONTROL] + [NORMAL] * 27
BPE = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.merges": ["a a"],
    "tokenizer.ggml.pre": "qwen2",
}


@pytest.fixture
def answer(tmp_path, generate):
    def run(*arguments, prompt="the quick brown fox jumps over the lazy dog", **options):
        file = small_gguf.write(tmp_path / "model.gguf", *arguments, **options)
        return generate(file, "--weights=f32", prompts=[prompt], max_tokens=10)["answers"][0]

    return run


def text_of(**own):
    return gguf_text.text_of(Settings("it", {f"tokenizer.ggml.{key}": own[key] for key in own}))[0]


YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({}, "irzogojqgo"),
        ({".rope.scale_linear": 4.0}, "iaoaosxd"),
        ({".rope.scaling.factor": 4.0}, "iaoaosxd"),
        ({".rope.scaling.factor": 2.0, ".rope.scale_linear": 4.0}, "orzogogogo"),
        ({".rope.scaling.factor": 4.0, ".rope.scaling.type": "none"}, "irzogojqgo"),
        ({".rope.scaling.attn_factor": 0.5}, "qgqnzog nz"),
        (
            YARN
            | {".rope.scaling.original_context_length": 32, ".rope.scaling.yarn_beta_fast": 2.0},
            "o",
        ),
        (YARN | {".rope.scaling.factor": 8.0, ".rope.scaling.attn_factor": 0.5}, "inzogqgqnz"),
        ({".rope.freq_base": 50.0}, "fao"),
        ({".attention.sliding_window": 4, ".attention.head_count": [2]}, "irzogojqgo"),
        ({"general.sampling.penalty_repeat": 3.0}, "ia zoeuqg"),
        (
            {"general.sampling.penalty_repeat": 3.0, "general.sampling.penalty_last_n": 4},
            "irzog nqg",
        ),
        (
            {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.add_bos_token": False},
            "qnzoeubzog",
        ),
    ],
)
def test_keys_give_llama_cpps_answer(keys, text, answer):
    """Each text is what llama-server b9222 gave for the same file, at temperature 0."""
    assert answer(kinds=KINDS, keys=keys)["text"] == text


def test_a_tensor_of_rope_factors_gives_llama_cpps_answer(answer):
    assert (
        answer(kinds=KINDS, tensors={"rope_freqs.weight": np.linspace(1, 8, 16)})["text"]
        == "onzogogog"
    )


@pytest.mark.parametrize(
    "types",
    [
        ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
        ("Q2_K", "Q3_K", "IQ4_XS", "TQ1_0", "TQ2_0", "NVFP4", "Q4_K"),
    ],
)
def test_a_mixture_of_types_answers_as_its_values_do(types, answer, generate, tmp_path):
    modules = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    tensors = {
        f"blk.0.{module}.weight": (gguf_bytes(name, 256, 256), gguf.GGMLQuantizationType[name])
        for module, name in zip(modules, types, strict=True)
    }
    file = small_gguf.write(tmp_path / "mixed.gguf", kinds=KINDS, tensors=tensors, size=256)
    found = generate(file, prompts=["the fox"], max_tokens=3)["answers"][0]
    values = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}
    expected = answer(kinds=KINDS, tensors=values, size=256, prompt="the fox")
    assert found["tokens"] == expected["tokens"][:3]


def test_suppressed_tokens_never_come(answer):
    first = answer(kinds=KINDS)["tokens"][0]
    assert (
        first
        not in answer(kinds=KINDS, keys={"tokenizer.ggml.suppress_tokens": [first, 99]})["tokens"]
    )


@pytest.mark.parametrize(
    ("end", "others", "keys", "text"),
    [
        ("<|im_end|>", [], {}, "Yes"),
        ("<end_of_turn>", [], {}, "Yes"),
        ("</s>", [], {}, "Yes"),
        ("<|file_sep|>", [], {}, "Yes"),
        ("<|end|>", [], {}, "Yes"),
        ("over", [], {"tokenizer.ggml.eom_token_id": 3}, "Yes"),
        ("over", [], {"tokenizer.ggml.eom_token_id": 99}, "Yesover!"),
        ("<|file_sep|>", [], {"tokenizer.ggml.fim_sep_token_id": 0}, "Yes<|file_sep|>!"),
        ("<|end|>", ["<|return|>", "<|call|>"], {}, "Yes<|end|>!"),
        ("</s>", ["<|tool_response>"], {}, "Yes</s>!"),
    ],
)
def test_an_answer_ends_where_llama_cpp_ends_it(end, others, keys, text, answer):
    pieces, keys = ["aa", "a", "Yes", end, "!", "last", *others], BPE | keys
    found = answer(pieces, keys=keys | {"tokenizer.ggml.eos_token_id": 5}, in_turn=True, prompt="a")
    assert (found["text"], found["ending"]) == (text, "stop")


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        *((name, ["a", "Ġ1234"]) for name in ("gpt-2", "phi-2", "olmo")),
        *(
            (name, ["a", "Ġ", *"1234"])
            for name in ("smollm", "starcoder", "qwen2", "deepseek-r1-qwen")
        ),
        *((name, ["<s>", "a", "Ġ", "123", "4"]) for name in ("llama-bpe", "llama3", "falcon3")),
        ("smaug-bpe", ["a", "Ġ", "123", "4"]),
    ],
)
def test_other_names_of_a_pre_tokenizer(name, cut):
    pieces = ["<s>", *"aĠ1234", "12", "123", "1234", "Ġ1234"]
    merges = ["1 2", "12 3", "123 4", "Ġ 1234"]
    text = text_of(model="gpt2", pre=name, tokens=pieces, merges=merges, bos_token_id=0)
    assert [pieces[token] for token in text.encode("a 1234")] == cut


def test_byte_pairs_are_cut_as_by_the_original(smol):
    described = json.loads((smol / "tokenizer.json").read_text())["model"]
    pieces = sorted(described["vocab"], key=described["vocab"].get)
    kinds = (CONTROL,) * 17 + (NORMAL,) * (len(pieces) - 17)
    text = text_of(
        model="gpt2", pre="smollm", tokens=pieces, merges=described["merges"], token_type=kinds
    )
    passage = PASSAGE + "<|im_end|>  你好 2026"
    assert text.encode(passage, raw=True) == source.open_checkpoint(smol).text.encode(
        passage, raw=True
    )
    assert text.decode(text.encode(passage)) == passage


def test_sentence_pieces_merge_by_their_scores():
    pieces = ["<s>", "▁", "a", "b", "ab", "▁a", "bb", "<0xC3>", "<0xA9>"]
    kinds, scores = (CONTROL, *[NORMAL] * 6, BYTE, BYTE), (0, -9, -9, -9, -2, -3, -1, 0, 0)
    text = text_of(
        model="llama",
        tokens=pieces,
        scores=scores,
        token_type=kinds,
        bos_token_id=0,
        eos_token_id=0,
        unknown_token_id=0,
    )
    assert text.encode("ab abbé") == [0, 1, 4, 5, 6, 7, 8]
    assert text.decode(text.encode("ab abbé")) == " ab abbé"
    with pytest.raises(ValueError, match="no piece for one of its characters"):
        text.encode("abc")


def test_each_kind_of_token_is_shown_as_llama_cpp_shows_it(answer):
    pieces = ["a", "▁b", "▁c", "[PAD9]", "<unk>", "<|x|>", b"\xe4\xbd", b"\xa0", "<0x21>", "</s>"]
    kinds = [NORMAL, NORMAL, USER_DEFINED, UNUSED, UNKNOWN, CONTROL, NORMAL, NORMAL, BYTE, CONTROL]
    keys = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.eos_token_id": 9}
    assert answer(pieces, kinds, keys, in_turn=True, prompt="a")["text"] == " b▁c你!"


@pytest.mark.parametrize(
    "template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"]
)
def test_a_chat_begins_with_one_start_token(template, answer):
    found = answer(kinds=KINDS, keys={"tokenizer.chat_template": template}, prompt="a")
    assert found["prompt_tokens"] == [1, 3, 4]


def test_chatml_is_the_name_of_a_template(answer):
    pieces = ["aa", "<|im_start|>", "<|im_end|>", *"Ċaeinrstu"]
    keys = BPE | {"tokenizer.chat_template": "chatml"}
    found = answer(pieces, [NORMAL, CONTROL, CONTROL] + [NORMAL] * 9, keys, prompt="a")
    chat = "".join(pieces[token] for token in found["prompt_tokens"])
    assert chat == "<|im_start|>userĊa<|im_end|>Ċ<|im_start|>assistantĊ"


EXPERTS = {f"blk.0.ffn_{part}.weight": None for part in ("gate", "up", "down")} | {
    "blk.0.ffn_gate_inp.weight": np.ones((2, SIZE)),
    **{
        f"blk.0.ffn_{part}_exps.weight": np.ones((2, SIZE, SIZE)) for part in ("gate", "up", "down")
    },
}
Q8_1 = np.zeros((SIZE, 2 * gguf.GGML_QUANT_SIZES[9][1]), np.uint8), gguf.GGMLQuantizationType.Q8_1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"keys": {".expert_count": 2, ".expert_used_count": 1}, "tensors": EXPERTS},
            "as Mixtral is",
        ),
        ({"keys": {".attention.scale": 0.5}}, "llama.attention.scale 0.5"),
        ({"keys": {".attention.causal": False}}, "llama.attention.causal False"),
        ({"keys": {".rope.dimension_count": 16}}, "llama.rope.dimension_count 16"),
        ({"keys": {".rope.scaling.type": "longrope"}}, "llama.rope.scaling.type 'longrope'"),
        ({"keys": {".attention.head_count_kv": [1, 2]}}, "one size for all layers"),
        (
            {"keys": {".attention.layer_norm_rms_epsilon": None}},
            "has no llama.attention.layer_norm_rms",
        ),
        ({"keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version 1"),
        ({"keys": {"tokenizer.ggml.unheard_of": True}}, "tokenizer.ggml.unheard_of True"),
        ({"keys": {"general.sampling.mirostat": 2}}, "general.sampling.mirostat 2"),
        ({"keys": {"general.type": "adapter"}}, "is an adapter"),
        ({"keys": {"split.count": 3}}, "one of 3 parts"),
        ({"keys": BPE | {"tokenizer.ggml.pre": None}}, "not named in tokenizer.ggml.pre"),
        ({"tensors": {"blk.0.attn_output.scale": [0.1]}}, "tensor blk.0.attn_output.scale, which"),
        (
            {"tensors": {"blk.0.attn_q_norm.weight": np.ones(32)}},
            "tensor blk.0.attn_q_norm.weight, which",
        ),
        ({"tensors": {"output_norm.bias": np.ones(SIZE)}}, "tensor output_norm.bias, which"),
        ({"tensors": {"blk.0.attn_k.weight": None}}, "no tensor blk.0.attn_k.weight"),
        ({"tensors": {"blk.0.attn_k.weight": Q8_1}}, "blk.0.attn_k.weight cannot be loaded"),
        (
            {"tensors": {"rope_freqs.weight": np.ones(16)}, "architecture": "qwen2"},
            "rope_freqs.weight, which",
        ),
        ({"architecture": "qwen3"}, "no tensor blk.0.attn_q_norm.weight"),
        ({"architecture": "x\x1b]0;y\x07"}, r"architecture is 'x\x1b]0;y\x07'"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(options, words, tmp_path, refusal):
    assert words in refusal(small_gguf.write(tmp_path / "model.gguf", **options), prompts=["a"])

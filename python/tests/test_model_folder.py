"""A folder means to `generate` what it means to transformers, or it is refused by name."""

import json
import shutil

import numpy as np
import pytest
from generating import PROMPTS, SCALED, assert_as_transformers, edit, tiny_models, tokens_of
from safetensors.numpy import load_file, save_file

from tilewright._models import source
from tilewright._models.sampling import Sampler


@pytest.fixture
def as_transformers(generate):
    """Checks the prompts' tokens and the answers, and gives the latter."""

    def check(folder):
        transformers = tiny_models().transformers
        result, tokenizer = (
            generate(folder, "--weights=f32"),
            transformers.AutoTokenizer.from_pretrained(folder),
        )
        for prompt, answer in zip(PROMPTS, result["answers"], strict=True):
            chat = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True
            )
            assert answer["prompt_tokens"] == chat["input_ids"]
        assert_as_transformers(result, transformers.AutoModelForCausalLM.from_pretrained(folder))
        return tokens_of(result)

    return check


def tensors_of(folder):
    return {
        name: data
        for file in folder.glob("*.safetensors")
        for name, data in load_file(file).items()
    }


def store(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name, {"format": "pt"})


def add_tensor(folder, name, data):
    store(folder, tensors_of(folder) | {name: data})


YARN = SCALED | {"rope_type": "yarn"}


@pytest.mark.parametrize(
    "values",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500.0, "rope_scaling": {"type": "dynamic", "factor": 4.0}},
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 70.0},
            "rope_scaling": {"type": "linear", "factor": 3.0},
        },
        {"rope_parameters": YARN | {"factor": None}},
        {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 3, "beta_slow": 0.5}},
        {"rope_parameters": YARN | {"attention_factor": 2.0}},
        {"rope_parameters": YARN, "original_max_position_embeddings": 100},
    ],
)
def test_every_spelling_of_rope(values, copied, generate, as_transformers):
    plain = tokens_of(generate(folder := copied("qwen3"), "--weights=f32"))
    edit(folder / "config.json", drop=["rope_parameters"], **values)
    assert as_transformers(folder) != plain


@pytest.mark.parametrize(
    "rules",
    [
        lambda said: {"repetition_penalty": 1.8},
        lambda said: {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        lambda said: {"suppress_tokens": [said[2]], "begin_suppress_tokens": [said[0]]},
        lambda said: {"bad_words_ids": [said[1:3], [0]], "sequence_bias": [[[said[0], 7], 9.0]]},
        lambda said: {"eos_token_id": [said[0], said[5]], "min_new_tokens": 3},
        lambda said: {"eos_token_id": said[:4], "min_length": 14},
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_rules_for_choosing_tokens(rules, file, copied, generate, as_transformers):
    plain = tokens_of(generate(folder := copied("llama"), "--weights=f32"))
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit(folder / file, **rules(plain[0]))
    assert as_transformers(folder) != plain


def test_the_generation_config_alone_counts_where_there_is_one(copied, generate, as_transformers):
    plain = tokens_of(generate(folder := copied("llama"), "--weights=f32"))
    edit(folder / "generation_config.json", drop=["eos_token_id"])
    edit(folder / "config.json", eos_token_id=plain[0][1], repetition_penalty=2.0)
    assert len(as_transformers(folder)[0]) == 12


def test_sampling_and_length_default_to_the_models_own(copied, generate, refusal):
    greedy = tokens_of(generate(folder := copied("llama")))
    edit(
        folder / "generation_config.json",
        do_sample=True,
        temperature=9.0,
        top_k=1,
        top_p=0.9,
        min_p=0.1,
    )
    assert source.open_checkpoint(folder).rules.sampler == Sampler(0, 1, 0.9, 0.1)
    assert tokens_of(generate(folder)) == tokens_of(generate(folder, "--temperature=5")) == greedy
    assert tokens_of(generate(folder, "--temperature=5", "--top-k=0", "--seed=0")) != greedy

    edit(folder / "generation_config.json", max_new_tokens=3, typical_p=0.5)
    assert tokens_of(generate(folder, max_tokens=None)) == [tokens[:3] for tokens in greedy]
    assert tokens_of(generate(folder)) == greedy
    assert "typical_p" in refusal(folder, "--temperature=1")


@pytest.mark.parametrize("head", ["other", "equal", "alone"])
def test_a_stored_head_beside_a_tied_config(head, copied, generate, as_transformers):
    tied = generate(folder := copied("llama"), "--weights=f32")
    tensors, name = tensors_of(folder), "model.embed_tokens.weight"
    embedding = tensors.pop(name) if head == "alone" else tensors[name]
    store(folder, tensors | {"lm_head.weight": embedding[:: -1 if head == "other" else 1].copy()})
    assert (as_transformers(folder) == tokens_of(tied)) == (head != "other")
    assert (generate(folder)["weight_bytes"] == tied["weight_bytes"]) == (head != "other")


@pytest.mark.parametrize("name", ["model.safetensors", "named.safetensors"])
def test_which_weight_files_count(name, copied, generate, as_transformers):
    from_shards = tokens_of(generate(folder := copied("qwen3"), "--weights=f32"))
    other = {key: -data for key, data in tensors_of(folder).items()}
    store(folder, other, "stray.safetensors")
    assert as_transformers(folder) == from_shards
    store(folder, other, name)
    if name != "model.safetensors":
        edit(folder / "config.json", transformers_weights=name)
    assert as_transformers(folder) != from_shards


def test_what_cannot_change_the_answer_is_accepted(copied, generate):
    plain = generate(folder := copied("qwen2"))["answers"]
    add_tensor(folder, "model.layers.0.self_attn.rotary_emb.inv_freq", np.ones(16, np.float32))
    harmless = {"unsloth_fixed": True, "use_mrope": False, "_name_or_path": "x", "unheard_of": None}
    edit(
        folder / "config.json",
        **harmless,
        use_sliding_window=True,
        sliding_window=8,
        max_window_layers=2,
        layer_types=None,
    )
    edit(folder / "generation_config.json", num_beams=1, length_penalty=2.0)
    assert generate(folder)["answers"] == plain


def config(**values):
    return lambda folder: edit(folder / "config.json", **values)


def generation(**values):
    return lambda folder: edit(folder / "generation_config.json", **values)


def tensor(name, *shape, dtype=np.float32):
    return lambda folder: add_tensor(folder, name, np.ones(shape, dtype))


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def with_a_shard_twice(folder):
    shutil.copy(min(folder.glob("*.safetensors")), folder / "old.safetensors")
    index = folder / "model.safetensors.index.json"
    edit(index, weight_map=json.loads(index.read_text())["weight_map"] | {"x": "old.safetensors"})


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (config(attention_multiplier=0.1), "attention_multiplier 0.1"),
        (config(is_causal=False), "is_causal False"),
        (config(sliding_window=16), "sliding_window 16"),
        (config(hidden_act="gelu"), "hidden_act 'gelu'"),
        (config(rope_interleaved=True), "rope_interleaved True"),
        (config(rope_parameters=YARN | {"alpha": 2}), "alpha 2"),
        (config(mlp_bias=True), "no tensor model.layers.0.mlp.gate_proj.bias"),
        (config(intermediate_size=32), "it must be [32, 64]"),
        (generation(num_beams=4), "num_beams 4"),
        (generation(stop_strings=["x"]), "stop_strings"),
        (generation(forced_eos_token_id=0), "forced_eos_token_id 0"),
        (generation(exponential_decay_length_penalty=[1, 2]), "exponential_decay_length_penalty"),
        (generation(unheard_of=1), "unheard_of 1"),
        (generation(repetition_penalty="1,1"), "repetition_penalty '1,1'"),
        (generation(bad_words_ids=[[300]]), "bad_words_ids"),
        (tensor("model.layers.0.self_attn.q_proj.bias", 128), "q_proj.bias, which"),
        (tensor("model.layers.1.self_attn.q_norm.weight", 32), "q_norm.weight, which"),
        (tensor("lm_head.bias", 300), "lm_head.bias, which"),
        (tensor("model.norm.weight", 64, dtype=np.int8), "model.norm.weight is I8"),
        (with_a_shard_twice, "is both in"),
        (written("adapter_config.json", "{}"), "holds an adapter"),
        (written("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (written("special_tokens_map.json", "[]"), "special_tokens_map.json is damaged"),
        (written("generation_config.json", ""), "generation_config.json is cut off"),
        (written("chat_template.jinja", "{{ raise_exception('no\x1b[2J') }}"), r"skips: no\x1b[2J"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(spoil, words, copied, refusal):
    spoil(folder := copied("llama"))
    assert words in refusal(folder)


def test_the_tokenizers_side_files(copied, as_transformers):
    folder = copied("llama")
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    edit(folder / "special_tokens_map.json", bos_token={"content": "<|user|>"})
    as_transformers(folder)
    edit(folder / "added_tokens.json", **{"k b": 300})
    text = source.open_checkpoint(folder).text
    assert text.encode("k b") == [text.tokenizer.token_to_id("<|user|>"), 300]


def test_a_template_has_what_transformers_gives_it(copied, as_transformers):
    (folder := copied("llama")).joinpath("chat_template.jinja").write_text(
        "{{ (tools is none, documents is none) | tojson }}{{ strftime_now('%Y') > '2' }}"
        "{% for m in messages %}{% generation %}{{ m.content[:9] | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}"
    )
    as_transformers(folder)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_files_as_windows_saves_them(encoding, newline, copied, generate):
    folder = copied("llama")
    (folder / "chat_template.jinja").write_text(
        "é\n{{ messages[0].content }}\n{% if true %}\n:{% endif %}\n"
    )
    clean = generate(folder)["answers"]
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(file.read_text().replace("\n", newline).encode(encoding))
    assert generate(folder)["answers"] == clean


def test_a_file_in_a_code_page_is_named(copied, refusal):
    (folder := copied("llama")).joinpath("chat_template.jinja").write_bytes("é".encode("cp1252"))
    assert "chat_template.jinja is not Unicode text" in refusal(folder)

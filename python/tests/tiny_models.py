"""Small random models, saved as transformers does and as GGUF."""

import json
import re

import gguf
import numpy as np
import tokenizers
import torch
import transformers

TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}<|assistant|>"
SPECIALS = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


def save_folder(folder, passage, model_type, **settings):
    """Returns the model, in float32."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([passage], trainer)

    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 128}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes | settings, vocab_size=300, bos_token_id=None, eos_token_id=0
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.save_pretrained(folder, max_shard_size="200KB")
    tokenizer.save(str(folder / "tokenizer.json"))
    # Or transformers would cut a Qwen's text by its own rules, and not by those of tokenizer.json.
    settings = {"chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return model


def greedy(model, prompt, count):
    with torch.no_grad():
        tokens = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            max_new_tokens=count,
            do_sample=False,
        )
    return tokens[0, len(prompt) :].tolist()


def save_gguf(folder, path, type_of=lambda name: "F32", pre=None):
    """By the conventions of llama.cpp's converter, with the names that `gguf` gives."""
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = config.model_type.replace("_", "")
    # For Qwen2, transformers splits text in that model's way, whatever tokenizer.json says.
    pre = pre or ("qwen2" if architecture == "qwen2" else "gpt-2")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_used_count(getattr(config, "num_experts_per_tok", 0))

    described = json.loads((folder / "tokenizer.json").read_text())
    pieces = sorted(described["model"]["vocab"], key=described["model"]["vocab"].get)
    added = {token["content"] for token in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(pieces)
    writer.add_token_types([3 if piece in added else 1 for piece in pieces])
    writer.add_token_merges(
        [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in described["model"]["merges"]
        ]
    )
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )

    stacks = {}
    tensors = {
        name: data
        for file in folder.glob("*.safetensors")
        for name, data in load_file(file).items()
    }
    for name in sorted(tensors):
        stacks.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(
            tensors[name].float().numpy()
        )
    (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, stack in stacks.items():
        data = np.stack(stack) if "experts" in name else stack[0]
        if architecture == "llama" and re.search("[qk]_proj", name):
            data = (
                data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
                .swapaxes(1, 2)
                .reshape(data.shape)
            )
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = gguf.GGMLQuantizationType[type_of(name) if data.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(data, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Saves a few layers of two real hybrid shapes with random weights, for the `recurrent` suite."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPES: dict[str, dict[str, Any]] = {
    "8 layers of Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "16 layers of Mamba-2 370M": {
        "model_type": "mamba2",
        "num_hidden_layers": 16,
        "num_heads": 32,
        "n_groups": 1,
    },
}

if __name__ == "__main__":
    for name, shape in SHAPES.items():
        config = transformers.AutoConfig.for_model(
            **shape, hidden_size=1024, vocab_size=49152, tie_word_embeddings=True
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(Path(sys.argv[1], name))

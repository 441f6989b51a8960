"""The `model` suite: a whole model, beside llama.cpp and stock transformers."""

"""`tilewright generate`: a decoder for the Llama and Qwen families, on the public operators alone.

Read model.py and batching.py. The rest turns files into weights, and text into tokens: folder*.py
read a folder as transformers does, and gguf*.py read a GGUF file as llama.cpp does.
"""

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3_moe")

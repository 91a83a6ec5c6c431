"""Runs a GGUF file in llama.cpp."""

"""Writes a language model as the one file that llama.cpp runs."""

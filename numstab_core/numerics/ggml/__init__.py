"""Rounds to llama.cpp's formats, and packs them. scaled/targets.py describes them."""

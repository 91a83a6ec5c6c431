"""A GGUF file's settings and vocabulary: made from a Hugging Face model's, and read as llama.cpp reads them."""

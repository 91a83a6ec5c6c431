"""How llama.cpp names and lays out the tensors of a Hugging Face model."""

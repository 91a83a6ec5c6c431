"""The inputs of models that take pictures together with text: vision-language models, and those like CLIP."""

"""Text that a model writes from random first words. It keeps rounding from fitting only the domain of the data."""

from typing import Any

import torch

from numstab_core.backends.torch.isolation import seeded
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.executable import Tokens

_TEXTS = 16
_TEXTS_IN_A_BATCH = 4
_TOKENS = 48  # in each text
_COMMON = (300, 8000)  # tokens. In most vocabularies, bytes and special tokens come before, and rare words after.
_AS_IT_PREDICTS = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}


def own_text(model: TorchModel, like: Batch) -> list[Batch]:
    """Have the model write texts. There are none if it cannot write from tokens alone.

    They start with the model's first token if `like` does.
    """
    if "input_ids" not in like.kwargs:
        return []

    def sample(module: Any, batch: Batch) -> Tokens:
        config = module.config.get_text_config()
        first_token = batch.kwargs["input_ids"][0, 0]
        prompts = torch.randint(*_COMMON, (_TEXTS, 1)).to(first_token.device) % config.vocab_size
        if first_token == config.bos_token_id:
            prompts = torch.cat([first_token.expand(_TEXTS, 1), prompts], 1)
        new_tokens = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS) - prompts.shape[1]
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "num_beams": 1, "use_cache": True}
        texts = module.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, **_AS_IT_PREDICTS)
        return list(texts.flatten().tolist())

    with seeded(model.device), transformers_silenced():
        generated = model.generate([like], sample)
    if not isinstance(generated, list):
        return []
    texts = torch.tensor(generated[0]).view(_TEXTS, -1)
    return [Batch((), {"input_ids": group}) for group in texts.split(_TEXTS_IN_A_BATCH)]

"""Text that a model writes from random first words. It keeps rounding from fitting only the domain of the data."""

from contextlib import suppress
from typing import Any

import torch

from numstab_core.backends.torch.isolation import seeded
from numstab_core.backends.torch.precision.hugging_face import quietly
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.backends.torch.workload import Batch

_TEXTS, _TOKENS, _TEXTS_IN_A_BATCH = 16, 48, 4
_COMMON = (300, 8000)  # tokens. In most vocabularies, bytes and special tokens come before, and rare words after.
_AS_IT_PREDICTS = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}


def own_text(runner: TorchRunner) -> list[Batch]:
    """Empty for a model that cannot write from tokens alone. A text starts as the runner's first, if that marks it."""
    with (
        suppress(Exception),
        runner.with_batches(()).workload_under(None) as workload,
        seeded(runner.device),
        quietly(),
    ):
        model: Any = workload.model
        config, first = model.config.get_text_config(), runner.batches[0].kwargs["input_ids"][0, 0]
        ids = torch.randint(*_COMMON, (_TEXTS, 1)) % config.vocab_size
        ids = torch.cat([first.expand(_TEXTS, 1), ids], 1) if first == config.bos_token_id else ids
        more = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS) - ids.shape[1]
        lengths = {"min_new_tokens": more, "max_new_tokens": more, "num_beams": 1, "use_cache": True}
        written = model.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **_AS_IT_PREDICTS)
        return [Batch((), {"input_ids": some}) for some in written.split(_TEXTS_IN_A_BATCH)]
    return []

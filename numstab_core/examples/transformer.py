"""The example transformer as a module that can be run. Its weights and their flaws are in example_checkpoints.py."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from numstab_core.base.errors import NumstabError
from numstab_core.examples.example_checkpoints import (
    CONTEXT,
    HEADS,
    HIDDEN,
    LABEL,
    LAYERS,
    VOCABULARY,
    WIDTH,
    example_weights,
)
from numstab_core.models.inputs.built_in_texts import TEXTS
from numstab_core.models.sources.loaded_model import LoadedModel, from_module

_NORM_EPS = 1e-5
_DEFAULT_TEXT = "Weights that fit a format can still overflow it when they run."


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.scale = (WIDTH // HEADS) ** 0.5

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / self.scale
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(WIDTH, eps=_NORM_EPS)
        self.attn = Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH, eps=_NORM_EPS)
        self.mlp = nn.Sequential()
        self.mlp.add_module("up", nn.Linear(WIDTH, HIDDEN))
        self.mlp.add_module("act", nn.GELU())
        self.mlp.add_module("down", nn.Linear(HIDDEN, WIDTH, bias=False))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.attn_norm(hidden))
        result: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.embed_positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH, eps=_NORM_EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        hidden = self.embed_tokens(tokens) + self.embed_positions(torch.arange(tokens.shape[1], device=tokens.device))
        return {"logits": self.lm_head(self.norm(self.layers(hidden)))}


def _example_model() -> Transformer:
    model = Transformer().eval()
    model.load_state_dict({name: torch.from_numpy(values) for name, values in example_weights().items()})
    return model


def faulty_port() -> Transformer:
    """The example with a bug: it divides attention's scores by the root of the model's width, and not a head's."""
    model = _example_model()
    for module in model.modules():
        if isinstance(module, Attention):
            module.scale = WIDTH**0.5
    return model


def load_example(several_batches: bool = False, user_texts: Sequence[str] = ()) -> LoadedModel:
    """The example with a batch for each text.

    With `several_batches`, the built-in texts follow the user's. Without it, one is used only if the user gave none.
    """
    longest = max((len(text.encode()) for text in user_texts), default=0)
    if longest > CONTEXT:
        raise NumstabError(f"The text has {longest:,} bytes, and the limit for this model is {CONTEXT}.")
    texts = list(user_texts)
    if several_batches:
        texts += TEXTS
    elif not texts:
        texts = [_DEFAULT_TEXT]
    batches = [torch.tensor([list(text.encode()[:CONTEXT])]) for text in texts]
    return from_module(_example_model(), batches, LABEL)

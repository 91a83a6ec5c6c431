"""The example transformer as a module that can be run. Its weights and their flaws are in weights.py."""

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


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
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
        self.attn_norm, self.attn, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), Attention(), nn.RMSNorm(WIDTH, 1e-5)
        self.mlp = nn.Sequential()
        for name, layer in {
            "up": nn.Linear(WIDTH, HIDDEN),
            "act": nn.GELU(),
            "down": nn.Linear(HIDDEN, WIDTH, False),
        }.items():
            self.mlp.add_module(name, layer)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attn(self.attn_norm(hidden))
        result: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.embed_positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, 1e-5), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        hidden = self.embed_tokens(tokens) + self.embed_positions(torch.arange(tokens.shape[1], device=tokens.device))
        return {"logits": self.lm_head(self.norm(self.layers(hidden)))}


def _example_model() -> Transformer:
    model = Transformer().eval()
    model.load_state_dict({name: torch.from_numpy(values) for name, values in example_weights().items()})
    return model


def faulty_port() -> Transformer:
    """It divides the attention scores by the root of the model's width, where that should be a head's."""
    model = _example_model()
    for module in model.modules():
        if isinstance(module, Attention):
            module.scale = WIDTH**0.5
    return model


def load_example(several_batches: bool = False, own: Sequence[str] = ()) -> LoadedModel:
    """`own` are the user's texts, which come before the several built-in ones, or replace the single one."""
    if (longest := max((len(text.encode()) for text in own), default=0)) > CONTEXT:
        raise NumstabError(f"The text has {longest:,} bytes, and the limit for this model is {CONTEXT}.")
    texts = (
        [*own, *TEXTS] if several_batches else own or ["Weights that fit a format can still overflow it when they run."]
    )
    return from_module(_example_model(), [torch.tensor([list(text.encode()[:CONTEXT])]) for text in texts], LABEL)

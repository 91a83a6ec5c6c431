"""Builds the Hugging Face model of a case that comes in as a folder. Nothing here imports numstab.

A folder holds no code, so its fault is planted in the weights, by scalings and shifts that change nothing in exact
arithmetic. A convolutional body gives a ResNet, and any other a Llama.
"""

import torch
import transformers

from tests.audit.modules import bitten_positions

VOCABULARY = 64


def model_and_batches(case):
    torch.manual_seed(case.seed)
    with torch.no_grad():
        return _resnet(case) if case.body == "convolutional" else _llama(case)


def _resnet(case):
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=case.columns
    )
    model = transformers.ResNetForImageClassification(config)
    count = case.batches * case.examples
    pictures = torch.randn(count, 3, 16, 16) + 2 * torch.randn(count, 3, 1, 1)
    for _ in range(30):
        model(pictures)  # so that the norms' statistics are the data's
    stem = model.resnet.embedder.embedder
    if case.fault in ("absorption", "collision"):
        model.classifier[1].bias += 0.5 if case.is_twin else 20_000  # a level that all the logits share
    else:
        gain = 4 if case.is_twin else {"overflow": 1e5, "underflow": 1e-8}.get(case.fault, 1000)
        stem.convolution.weight *= gain
        stem.normalization.running_mean *= gain
        stem.normalization.running_var *= gain**2
        if gain < 1:  # the norm's epsilon now rules its variance
            stem.normalization.weight *= 5e4
    return model.eval(), [{"pixel_values": batch} for batch in pictures.split(case.examples)]


def _llama(case):
    """The fault bites at one rare token, whose embedding alone has a feature that the MLP reads."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        max_position_embeddings=64,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    rare = VOCABULARY - 1
    embedding = model.model.embed_tokens.weight
    if case.fault in ("overflow", "buffer"):
        embedding[rare] *= 4 if case.is_twin else 1e6
    elif case.fault == "hidden overflow":
        mlp = model.model.layers[0].mlp
        gain = 4 if case.is_twin else 20_000
        mlp.up_proj.weight *= gain
        mlp.down_proj.weight /= gain
    elif case.fault == "underflow":
        mlp = model.model.layers[0].mlp
        gain = 2 if case.is_twin else 2e5
        mlp.up_proj.weight /= gain * gain**0.3
        mlp.down_proj.weight *= gain
    else:  # all the logits share a shift, which absorbs their differences
        model.lm_head.weight[:, 0] = 0.5 if case.is_twin else 3000
        embedding[rare, 0] = 1
    bites = bitten_positions(case).bool()
    ids = torch.randint(rare, bites.shape).masked_fill(
        bites & (torch.rand(bites.shape) < 2 / bites.sum() ** 0.25), rare
    )
    return model, [{"input_ids": batch} for batch in ids.split(case.examples)]

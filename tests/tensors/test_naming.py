import numpy as np
import pytest

import numstab_core as ns


def labels(shapes):
    table = ns.scan({name: np.ones(shape) for name, shape in shapes.items()}, "fp16").table
    return {row.name: (row.op_type, row.role) for row in table.itertuples()}


M, V, K = (4, 4), (4,), (4, 4, 3, 3)


@pytest.mark.parametrize(
    ("name", "shape", "op_type", "role"),
    [
        ("model.layers.0.self_attn.q_proj.weight", M, "attention", "weight"),
        ("model.layers.0.self_attn.q_norm.weight", V, "norm", "weight"),
        ("model.layers.0.post_attention_layernorm.weight", V, "norm", "weight"),
        ("model.layers.0.mlp.experts.gate_up_proj", (2, 4, 4), "matmul", "weight"),
        ("model.embed_tokens.weight", M, "embedding", "weight"),
        ("lm_head.weight", M, "matmul", "weight"),
        ("embed_out.weight", M, "matmul", "weight"),
        ("transformer.h.0.attn.bias", (1, 1, 4, 4), "attention", "buffer"),
        ("transformer.h.0.ln_1.bias", V, "norm", "weight"),
        ("encoder.block.0.layer.1.DenseReluDense.wo.weight", M, "matmul", "weight"),
        ("bert.encoder.layer.0.attention.output.LayerNorm.gamma", V, "norm", "weight"),
        ("patch_embed.proj.weight", K, "conv", "weight"),
        ("pos_embed", (1, 4, 4), "embedding", "weight"),
        ("blocks.0.ls1.gamma", V, "elementwise", "weight"),
        ("layer1.0.downsample.1.running_var", V, "norm", "buffer"),
        ("decoder.layers.0.self_attention.linear_qkv.layer_norm_weight", V, "norm", "weight"),
        ("language_model.encoder.layers.0.mlp.dense_h_to_4h.weight", M, "matmul", "weight"),
        ("language_model.embedding.word_embeddings.weight", M, "embedding", "weight"),
        ("layers.0.self_attn.in_proj_weight", M, "attention", "weight"),
        ("rnn.weight_hh_l0", M, "matmul", "weight"),
        ("features.0.weight", K, "conv", "weight"),
        ("prelu.weight", V, "activation", "weight"),
        ("optimizer.state.3.exp_avg_sq", M, "matmul", "optimizer"),
        ("state.0.momentum_buffer", K, "conv", "optimizer"),
        ("blocks.1.norm1.weight.grad", V, "norm", "gradient"),
        ("grads.fc.weight", M, "matmul", "gradient"),
        ("activations.layers.0.mlp", (2, 4, 4), "matmul", "activation"),
        ("hidden.weight", M, "matmul", "weight"),
        ("temperature", (), "other", "weight"),
    ],
)
def test_op_type_and_role_come_from_name_and_shape(name, shape, op_type, role):
    assert labels({name: shape})[name] == (op_type, role)


def test_a_bias_takes_the_type_of_its_weight():
    found = labels({"0.weight": K, "0.bias": V, "1.weight": V, "1.bias": V, "2.weight": M, "2.bias": V})
    assert [found[f"{i}.bias"][0] for i in range(3)] == ["conv", "norm", "matmul"]


def test_layers_sort_as_the_model_runs():
    order = [
        "shared.weight", "encoder.block.2.w", "encoder.block.10.w", "encoder.final_layer_norm.weight",
        "decoder.block.0.w", "lm_head.weight", "grads.a", "optimizer.state.0.exp_avg",
    ]  # fmt: skip
    assert list(labels(dict.fromkeys(sorted(order), V))) == order

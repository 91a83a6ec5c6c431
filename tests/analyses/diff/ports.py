"""A tiny Llama, the same model written anew with other names and fused layers, and faults to plant in either."""

import copy
import types

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from tests.models import tiny

WIDTH, HEADS = 32, 2
INPUTS = {"input_ids": torch.randint(5, 70, (1, 24), generator=torch.manual_seed(0))}


def llama():
    torch.manual_seed(0)
    sizes = tiny.FOR_TEXT | {"num_hidden_layers": 3, "initializer_range": 0.15, "attention_bias": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight += torch.randn_like(weight) * (0.02 if "bias" in name else 0.1)
    return model


def planted(model, *faults):
    model = copy.deepcopy(model)
    for fault in faults:
        fault(model)
    return model


def _attention(module, x, cos, sin, interleaved=False, diagonal=0):
    def rotated(values):
        if interleaved:
            return values * cos + torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2) * sin
        return values * cos + modeling_llama.rotate_half(values) * sin

    q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in module(x))
    scores = rotated(q) @ rotated(k).mT * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def _rewrite_attention(layer, **options):
    def forward(self, hidden_states, position_embeddings, **_):
        def projections(x):
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)

        return self.o_proj(_attention(projections, hidden_states, *position_embeddings, **options)), None

    layer.self_attn.forward = types.MethodType(forward, layer.self_attn)


def activation(model):
    model.model.layers[1].mlp.act_fn = nn.GELU()


def eps(model):
    model.model.layers[2].input_layernorm.variance_epsilon = 1e-4


def rope_base(model):
    model.model.rotary_emb.inv_freq **= 1.1


def rope_interleaving(model):
    _rewrite_attention(model.model.layers[1], interleaved=True)


def missing_scale(model):
    model.model.layers[0].self_attn.scaling = 1.0


def missing_bias(model):
    model.model.layers[1].self_attn.v_proj.bias = None


def transposed(model):
    layer = model.model.layers[2].self_attn.o_proj
    layer.weight.data = layer.weight.T.contiguous()


def swapped_weights(model):
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = mlp.up_proj, mlp.gate_proj


def swapped_in_code(model):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))

    model.model.layers[2].mlp.forward = types.MethodType(forward, model.model.layers[2].mlp)


def mask_off_by_one(model):
    _rewrite_attention(model.model.layers[2], diagonal=1)


def scaled_result(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, result: result * 0.5)


def no_upcast(model):
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon))

    model.model.norm.forward = types.MethodType(forward, model.model.norm)


class Norm(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.gain, self.eps = nn.Parameter(original.weight.clone()), original.variance_epsilon

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.gain, self.eps)


def _fused(*layers):
    fused = nn.Linear(layers[0].in_features, sum(each.out_features for each in layers), layers[0].bias is not None)
    fused.load_state_dict({key: torch.cat([getattr(each, key) for each in layers]) for key in layers[0].state_dict()})
    return fused


class Mixer(nn.Module):
    interleaved = False

    def __init__(self, original):
        super().__init__()
        self.qkv, self.out = _fused(original.q_proj, original.k_proj, original.v_proj), _fused(original.o_proj)

    def forward(self, x, cos, sin):
        return self.out(_attention(lambda x: self.qkv(x).chunk(3, -1), x, cos, sin, self.interleaved))


class Gated(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.both, self.back, self.act = (
            _fused(original.gate_proj, original.up_proj),
            _fused(original.down_proj),
            F.silu,
        )

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.back(self.act(gate) * up)


class Block(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.n1, self.mix = Norm(original.input_layernorm), Mixer(original.self_attn)
        self.n2, self.ff = Norm(original.post_attention_layernorm), Gated(original.mlp)

    def forward(self, x, cos, sin):
        x = x + self.mix(self.n1(x), cos, sin)
        return x + self.ff(self.n2(x))


class Rewritten(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.table, self.last = copy.deepcopy(original.model.embed_tokens), Norm(original.model.norm)
        self.stack, self.read = nn.ModuleList(map(Block, original.model.layers)), _fused(original.lm_head)

    def forward(self, tokens):
        x, size = self.table(tokens), WIDTH // HEADS
        angles = torch.arange(tokens.shape[1]).outer(1 / 10000 ** (torch.arange(0, size, 2) / size)).repeat(1, 2)
        for block in self.stack:
            x = block(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return self.read(self.last(x))

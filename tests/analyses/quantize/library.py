"""compressed-tensors' own simulation of its presets, and plain torch's KL, to hold ours against."""

import copy

import torch
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


def parameters_for(weight, arguments, whole=None):
    """The scale, the zero point and NVFP4's global scale, from each block's lowest and highest value."""
    if arguments.strategy == "block":
        blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
        blocks = blocks.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    elif arguments.strategy == "tensor":
        blocks = weight.reshape(1, -1)
    else:
        blocks = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    whole = weight if whole is None else whole
    outer = generate_gparam(whole.min(), whole.max()) if arguments.strategy == "tensor_group" else None
    return *calculate_qparams(blocks.amin(-1), blocks.amax(-1), arguments, outer), outer


def simulated(model, preset, calibration):
    inputs, model = {}, copy.deepcopy(model)
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    hooks = [
        layer.register_forward_pre_hook(lambda own, args: inputs.setdefault(own, []).append(args[0].flatten()))
        for layer in layers.values()
    ]
    for batch in calibration:
        model(**batch)
    for hook in hooks:
        hook.remove()
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for name, layer in layers.items():
        parent, _, leaf = name.rpartition(".")
        fused = next((names for names in FUSED if leaf in names), [leaf])
        whole = torch.cat([layers[f"{parent}.{other}"].weight for other in fused])
        _set(layer, "weight", parameters_for(layer.weight, scheme.weights, whole))
        seen, arguments = torch.cat(inputs[layer]), scheme.input_activations
        if arguments and arguments.dynamic == "local":
            layer.input_global_scale.data = generate_gparam(seen.min(), seen.max())
        elif arguments and not arguments.dynamic:
            _set(layer, "input", parameters_for(seen, arguments))
    return model


def _set(layer, side, parameters):
    for name, value in zip(("scale", "zero_point", "global_scale"), parameters, strict=True):
        if value is not None and hasattr(layer, f"{side}_{name}"):
            getattr(layer, f"{side}_{name}").data = value


@torch.no_grad()
def kl(reference, candidate, batches):
    p, q = (
        torch.cat([model(**batch).logits.flatten(0, -2).double().log_softmax(-1) for batch in batches])
        for model in (reference, candidate)
    )
    return float((p.exp() * (p - q)).sum(-1).mean())


def token_batches(count, length=48, seed=0):
    ids = torch.randint(5, 70, (count, 1, length), generator=torch.manual_seed(seed))
    return [{"input_ids": each} for each in ids]

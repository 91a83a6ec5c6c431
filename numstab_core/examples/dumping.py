"""The code that the Compare page offers: plain torch that saves each module's output, in the order of execution."""

DUMP_OUTPUTS_CODE = """import torch

def dump(model, path, *args, **kwargs):
    outputs = {}
    def keep(name, result):
        first = result if torch.is_tensor(result) or result is None else result[0]
        if torch.is_tensor(first) and first.is_floating_point():
            outputs[name + "+" * sum(key.rstrip("+") == name for key in outputs)] = first.to("cpu", copy=True)
    hooks = [module.register_forward_hook(lambda _module, _args, result, name=name: keep(name, result))
             for name, module in model.named_modules() if name]
    with torch.no_grad():
        model(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    torch.save(outputs, path)
"""

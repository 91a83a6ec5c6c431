"""Builds a pipeline's components from their folders, with classes of diffusers and transformers alone."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from numstab_core.backends.torch.diffusion.library import library
from numstab_core.backends.torch.weights.lazy_tensors import lazy_tensor
from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.files.sources import variants
from numstab_core.files.sources.screening import read_settings, screened_copy
from numstab_core.models.sources.hugging_face import configs, stored_weights
from numstab_core.numerics.formats import Format
from numstab_core.results.skipped import Skipped

_WEIGHTS = re.compile(r"(diffusion_pytorch_model|pytorch_model|model)([.-].*)?\.(safetensors|bin)")
_VARIANT = re.compile(r"(diffusion_pytorch_model|model)\.(fp16|bf16)(-.*)?\.safetensors")
_ATTENTION_IN_OLD_FILES = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def known_class(name: Any, *bases: type, package: Any = None) -> Any:
    """The class of this name and kind that diffusers, or another `package`, exports. Raises NumstabError if none."""
    package = package or library()
    model_class = getattr(package, name, None) if isinstance(name, str) else None
    if not (isinstance(model_class, type) and issubclass(model_class, bases)):
        raise NumstabError(
            f"{package.__name__} has no class {name!r} of the kind that is needed, and numstab never runs a model's "
            "own code. Build it yourself, and pass it to ns.trace."
        )
    return model_class


def build_component(package_name: Any, class_name: Any, folder: Path, label: str) -> tuple[Any, Format | None]:
    """Build a model, a scheduler or a tokenizer. A model is in fp32, and comes with the format of its files."""
    diffusers = library()
    if package_name != "transformers":  # any other name may be that of a Python file in the folder
        component_class = known_class(class_name, diffusers.ModelMixin, diffusers.SchedulerMixin)
        if issubclass(component_class, diffusers.ModelMixin):
            return _diffusers_model(component_class, folder, label)
        return component_class.from_config(_config(folder, component_class.config_name, label)), None
    kinds = transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase
    component_class = known_class(class_name, *kinds, package=transformers)
    if issubclass(component_class, transformers.PreTrainedModel):
        return _transformers_model(class_name, folder, label)
    with screened_copy(folder) as screened:
        return component_class.from_pretrained(screened), None


def weight_files(folder: Path) -> list[Path]:
    """The files of a component's weights. Of several variants, such as fp16, they are those of the widest."""
    names = (path.name for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name))
    return [folder / name for name in variants.choose(names).chosen]


def other_variants(folder: Path, label: str) -> Iterator[Skipped]:
    """The files of a 16-bit variant that are not the widest weights, rounded. Its user would load other weights."""
    chosen = weight_files(folder)
    others = [path for path in sorted(folder.iterdir()) if _VARIANT.fullmatch(path.name) and path not in chosen]
    widest = stored_weights.read_all_weights(chosen) if others else {}
    for path in others:
        variant = stored_weights.read_weights(path)
        if not all(name in widest and _is_rounding_of(tensor, widest[name]) for name, tensor in variant.items()):
            reason = f"it holds other weights than {chosen[0].name}, which was run. Give a folder with just one of them"
            yield Skipped(f"{path.name} of {label}", reason, unread=1)


def _is_rounding_of(narrow: Tensor, wide: Tensor) -> bool:
    return torch.equal(narrow, wide.to(narrow.dtype))


def _config(folder: Path, name: str, label: str) -> dict[str, Any]:
    settings = read_settings(folder, name)
    if not isinstance(settings, dict):
        raise MissingFileError(f"{label} has no {name}.", names=[name])
    if settings.get("quantization_config"):
        raise NumstabError(f"{label} is already quantised, so there is no full-precision model to compare with.")
    checked: dict[str, Any] = configs.checked_settings(settings, label)
    return checked


def _weights(folder: Path, label: str) -> dict[str, Tensor]:
    files = weight_files(folder)
    if not files:
        raise MissingFileError(f"{label} has no weights.", names=["diffusion_pytorch_model.safetensors"])
    return stored_weights.read_all_weights(files)


def _transformers_model(class_name: str, folder: Path, label: str) -> tuple[nn.Module, Format]:
    config = configs.read_config(folder, label)
    config.architectures = [class_name]
    loaded = stored_weights.from_stored(configs.without_weights(config, label), _weights(folder, label), folder, label)
    if loaded.missing:
        raise NumstabError(f"{label}'s weights do not fit its config: the files lack {first_of(loaded.missing)}.")
    return loaded.model, loaded.origin.dtype


def _diffusers_model(model_class: Any, folder: Path, label: str) -> tuple[nn.Module, Format]:
    with nn.modules.module.register_module_parameter_registration_hook(_without_values):
        model = model_class.from_config(_config(folder, model_class.config_name, label))
    expected = model.state_dict().keys()
    stored = {name if name in expected else _new_name(name): tensor for name, tensor in _weights(folder, label).items()}
    missing, surplus = sorted(expected - stored.keys()), sorted(stored.keys() - expected)
    if missing or surplus:
        problem = f"the files lack {first_of(missing)}" if missing else f"it has no place for {first_of(surplus)}"
        raise NumstabError(f"{label}'s weights do not fit its config: {problem}.")
    model.load_state_dict({name: lazy_tensor(tensor, torch.float32) for name, tensor in stored.items()}, assign=True)
    return model.eval(), stored_weights.main_format(stored.values())


def _without_values(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Builds a model without weights. Its buffers are computed, since the files need not have those."""
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _new_name(name: str) -> str:
    for old, new in _ATTENTION_IN_OLD_FILES.items():
        name = name.replace(old, new)
    return name

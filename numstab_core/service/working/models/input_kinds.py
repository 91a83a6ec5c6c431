"""Tells from a model's settings alone which inputs it takes, so that a form can ask for just those."""

from dataclasses import dataclass
from pathlib import Path

from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.files.sources.exported_files import export_in
from numstab_core.files.sources.onnx_files import companions_folder, is_graph
from numstab_core.files.sources.screening import read_unscreened
from numstab_core.models.inputs.processors import has_tokenizer
from numstab_core.service.access import Access
from numstab_core.service.requests import SourceSpec
from numstab_core.service.working.sources import allowed_place, onnx_file_of

_ARRAYS = "named arrays, as .npz or .safetensors"


@dataclass(frozen=True)
class InputKinds:
    """What a model takes. The defaults are for one of which nothing is known yet."""

    takes_text: bool = True
    takes_target: bool = False  # it has an encoder and a decoder
    data: str = "prompts, pictures, sound, or named arrays"
    is_graph: bool = False


def input_kinds(subject: SourceSpec, access: Access, progress: Progress) -> InputKinds:
    """Read the model's config and its processors' settings. Of a model on the Hub, nothing else is fetched."""
    place = allowed_place(subject, access)
    if isinstance(place, str) and is_graph(place):
        return InputKinds(is_graph=True)
    if export_in([place]):
        return InputKinds(takes_text=False, data=_ARRAYS)
    graph_file = onnx_file_of(subject, access, progress) if isinstance(place, Path) else None
    folder = place if isinstance(place, Path) else hub.download(place, progress, "config").path
    if graph_file:
        folder = companions_folder(graph_file)
    diffusers_class = None if graph_file else diffusers_class_in(folder)
    if diffusers_class:
        return _of_diffusers(diffusers_class)
    config, processor = (_settings(folder, name) for name in ("config.json", "preprocessor_config.json"))
    if "sampling_rate" in processor:
        return InputKinds(takes_text=False, data="sound", is_graph=bool(graph_file))
    if has_tokenizer(folder) and "vision_config" in config and not graph_file and not config.get("is_encoder_decoder"):
        return InputKinds(data="pictures, or prompts and conversations that name them")
    if has_tokenizer(folder):
        takes_target = bool(config.get("is_encoder_decoder")) and not graph_file
        return InputKinds(takes_target=takes_target, data="prompts, as .txt, .jsonl or .csv", is_graph=bool(graph_file))
    if not config and not processor and not graph_file:
        return InputKinds()
    data = "pictures" if processor else _ARRAYS
    return InputKinds(takes_text=False, data=data, is_graph=bool(graph_file))


def _of_diffusers(class_name: str) -> InputKinds:
    if class_name.endswith("Pipeline"):
        return InputKinds(data="prompts, as .txt, .jsonl or .csv")
    return InputKinds(takes_text=False, data="pictures" if class_name.startswith(("Autoencoder", "VQ")) else _ARRAYS)


def _settings(folder: Path, name: str) -> dict[str, object]:
    settings = read_unscreened(folder, name) if (folder / name).is_file() else None
    return settings if isinstance(settings, dict) else {}

"""The sizes that an ONNX graph leaves free, which a form asks for."""

from numstab_core.base.progress import Progress
from numstab_core.files.sources.onnx_files import companions_folder
from numstab_core.models.inputs.processors import has_tokenizer
from numstab_core.service.access import Access
from numstab_core.service.requests import SourceSpec
from numstab_core.service.working.sources import onnx_file_of


def free_axes(given: SourceSpec, access: Access, progress: Progress) -> dict[str, int]:
    """A graph's free axes with their usual sizes. There are none to choose if the files beside it make its inputs."""
    from numstab_core.backends.onnx.declared import declared_inputs  # they need the onnx extra
    from numstab_core.backends.onnx.reading import read_graph
    from numstab_core.models.inputs.graphs import made_up

    path = onnx_file_of(given, access, progress)
    if path is None:
        return {}
    folder = companions_folder(path)
    if has_tokenizer(folder) or (folder / "preprocessor_config.json").is_file():
        return {}
    return made_up.free_axes(declared_inputs(read_graph(path, given.label)))

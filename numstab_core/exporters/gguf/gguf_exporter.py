"""Writes a Hugging Face language model as a GGUF file, and opens that again: in llama.cpp, if it is there."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from numstab_core.backends.llama_cpp.library import HOW_TO_GET_IT, LLAMA_CPP, find_library
from numstab_core.backends.llama_cpp.llama_model import LlamaCppModel
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.exporters.gguf.gguf_layout import GgufLayout
from numstab_core.exporters.gguf.gguf_writer import write_gguf
from numstab_core.files.readers.gguf_model import read_metadata
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.files.writers.carrying import Notes
from numstab_core.models.sources.gguf.gguf_comparison import compare_prompts
from numstab_core.models.sources.gguf.gguf_model import model_of_gguf, rope_factors_in
from numstab_core.models.sources.gguf.settings import run_by
from numstab_core.models.sources.gguf.text_differences import PLAIN_TEXTS, token_difference, vocabulary_texts
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.skipped import Skipped

# The most KL from what llama.cpp holds in fp16 whatever the file's types: its KV cache, and attention's sums.
OWN_KL = 1e-3
_LABEL = "the written file"


@dataclass(frozen=True)
class GgufExporter:
    """The `RunnableExporter` for GGUF. The Precision's `layers` say what each layer is written in."""

    layout: GgufLayout
    original: LoadedModel
    library: Path | None = field(default_factory=find_library)  # llama.cpp's

    @property
    def runtime(self) -> str:
        """Where `open` runs the file."""
        return LLAMA_CPP if self.library else "torch"

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        write_gguf(destination, self.layout, formats.layers, progress)
        return {}

    def open(self, precision: Precision, destination: Path) -> Executable:
        """Without llama.cpp, the file is read back into torch, and runs there as it would in llama.cpp."""
        give_back_memory()
        if self.library:
            return LlamaCppModel(self.library, destination, _LABEL)
        checkpoint = open_source(destination, ReadOptions()).checkpoints[-1]
        as_run = run_by(read_metadata(destination), rope_factors_in(checkpoint), self.layout.model.config)
        decoded = model_of_gguf(checkpoint, as_run.config, self.layout.model, _LABEL)
        return TorchModel(decoded.model, _LABEL).under(replace(IN_FP32, layers=decoded.inputs))

    def unchecked(self, destination: Path) -> list[Skipped]:
        """Check what `layout_for` has not, and list what the written file's run cannot vouch for.

        Raises NumstabError if llama.cpp splits plain text into other tokens than the original does.
        """
        tokenizer = self.original.task.processors.published_tokenizer
        unchecked = []
        if self.library:
            runtime = LlamaCppModel(self.library, destination, _LABEL)
            how = token_difference(tokenizer, runtime.tokenise, PLAIN_TEXTS)
            if how:
                raise NumstabError(f"Nothing was written, since llama.cpp's tokenizer is not the original's: {how}.")
            prompts = compare_prompts(self.layout.metadata, tokenizer, runtime, vocabulary_texts(tokenizer))
        else:
            unchecked.append(Skipped("Its run in llama.cpp", f"llama.cpp was not found. {HOW_TO_GET_IT}", unread=1))
            prompts = compare_prompts(self.layout.metadata, tokenizer, runtime=None, more_texts=())
        unchecked += [Skipped(f"The effect of its {other.part}", other.how, unread=1) for other in prompts.differences]
        return [*unchecked, *prompts.unread]

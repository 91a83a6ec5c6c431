"""The examples' addresses and what the pages say of each. Listing them does not load torch."""

from typing import NamedTuple

from numstab_core.examples.example_checkpoints import LABEL

TRANSFORMER = "example:transformer"
FAULTY_EXPORT = "example:faulty-export"
FAULTY_PORT = "example:faulty-port"
GRAPH = "example:onnx"
UNSTABLE = "example:unstable"
TRAINING = "example:training"
STALLED_TRAINING = "example:stalled-training"
VAE = "example:vae"
LLAMA = "example:llama"
GOOD_GGUF, SMALL_GGUF, FAULTY_GGUF = "example:gguf-8-bits", "example:gguf-4-bits", "example:faulty-gguf"
HISTORY = "example:history"
GALLERY = "gallery:"  # the start of the address of each model in gallery.py


class CatalogueEntry(NamedTuple):
    """What the pages show of an example: its title, and a sentence on what goes wrong in it."""

    title: str
    story: str


EXAMPLES = {
    TRANSFORMER: CatalogueEntry(
        LABEL, "A small byte-level model whose weights fit fp16, though its activations do not."
    ),
    FAULTY_EXPORT: CatalogueEntry(
        "Faulty export", "The example transformer in bf16, with one square matrix transposed."
    ),
    FAULTY_PORT: CatalogueEntry("Faulty port", "The example transformer, with the wrong scale in its attention."),
    GRAPH: CatalogueEntry(
        "attention.onnx (example)", "Its mask is built from fp32's lowest value, which 16 bits turn into -inf."
    ),
    UNSTABLE: CatalogueEntry(
        "Deep network without norms", "Each layer's weights are too large, so values grow with depth."
    ),
    TRAINING: CatalogueEntry("Example training run", "A run in fp16 that goes NaN."),
    STALLED_TRAINING: CatalogueEntry("Example stalled run", "In pure bf16, its updates are rounded away."),
    VAE: CatalogueEntry("Example VAE", "Its decoder's values outgrow fp16, as those of SDXL's VAE do."),
    LLAMA: CatalogueEntry("Example Llama", "A language model that can be written as a GGUF file."),
    GOOD_GGUF: CatalogueEntry("tiny-Q8_0.gguf", "The tiny Llama in 8 bits."),
    SMALL_GGUF: CatalogueEntry("tiny-Q4_0.gguf", "The tiny Llama in 4 bits."),
    FAULTY_GGUF: CatalogueEntry("reupload-Q8_0.gguf", "The tiny Llama in 8 bits, with the wrong base for RoPE."),
    HISTORY: CatalogueEntry("Example tensor history", "A tensor that overflows on its way through a softmax."),
    f"{GALLERY}square": CatalogueEntry(
        "A norm that squares in fp16",
        "One outlier feature of 400 is squared. The row comes out all zero, with no NaN to warn you.",
    ),
    f"{GALLERY}epsilon": CatalogueEntry(
        "An epsilon that becomes zero", "1e-8 is below fp16's smallest value, so a row of zeros is divided by zero."
    ),
    f"{GALLERY}mask": CatalogueEntry("A mask of -1e9", "The usual fill value does not fit fp16, and torch raises."),
    f"{GALLERY}positions": CatalogueEntry(
        "Positions in half precision",
        "Far into a long context, neighbouring positions round to one number, and get one rotation.",
    ),
    f"{GALLERY}log_softmax": CatalogueEntry(
        "The logarithm of a softmax", "An unlikely class gets probability zero in fp16, and so an infinite loss."
    ),
    f"{GALLERY}sum": CatalogueEntry("A sum that stalls", "Once the total is 256 times a term, bf16 adds nothing more."),
    f"{GALLERY}variance": CatalogueEntry(
        "Variance by the textbook formula",
        "The mean of the squares and the square of the mean agree in nearly every bit that is kept.",
    ),
}
EXHIBITS = [address for address in EXAMPLES if address.startswith(GALLERY)]
WITHOUT_CHECKPOINT = [GRAPH, VAE, LLAMA, *EXHIBITS]  # these can be run, but have no checkpoint to scan
TRAINING_RUNS = (TRAINING, STALLED_TRAINING)
GGUF_FILES = (GOOD_GGUF, SMALL_GGUF, FAULTY_GGUF)
WITH_FILES = (VAE, LLAMA, *GGUF_FILES)

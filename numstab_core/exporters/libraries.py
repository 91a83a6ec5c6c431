"""The optional libraries that write a quantised model. Nothing here loads torch."""

from numstab_core.base.extras import check_versions, import_extra


def check_libraries(*, for_gguf: bool) -> None:
    """Raise NumstabError unless those for a GGUF file, or else for a folder, are installed and recent enough."""
    if for_gguf:
        import_extra("gguf", "gguf", "Writing GGUF")
        check_versions("Writing GGUF", "transformers")
    else:
        check_versions("Writing a quantised model", "compressed-tensors", "torch", "transformers")

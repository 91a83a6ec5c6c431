"""Finds llama.cpp's shared library. Nothing here loads torch."""

import os
import shutil
from pathlib import Path

from numstab_core.base.errors import NumstabError

LLAMA_CPP = "llama.cpp"
SETTING = "NUMSTAB_LLAMA_CPP"  # its folder, or "none"
HOW_TO_GET_IT = f"Put its programs on the PATH, or set {SETTING} to its folder"

_PROGRAMS = ("llama-cli", "llama-server", "llama-perplexity")
_LIBRARIES = ("libllama.so", "libllama.so.0", "libllama.dylib", "llama.dll")
_SUBFOLDERS = (".", "lib", "bin", "build/bin", "../lib", "../lib64")  # of an installation, a build or a release


def find_library() -> Path | None:
    """The library in the folder that the setting names, or else beside the programs on the PATH.

    Raises NumstabError if the setting names a folder without it.
    """
    setting = os.environ.get(SETTING, "")
    if setting.lower() == "none":
        return None
    programs = filter(None, map(shutil.which, _PROGRAMS))
    homes = [Path(setting).expanduser()] if setting else [Path(program).resolve().parent for program in programs]
    places = (home / folder / name for home in homes for folder in _SUBFOLDERS for name in _LIBRARIES)
    library = next((place.resolve() for place in places if place.is_file()), None)
    if setting and not library:
        raise NumstabError(f"{SETTING} is {setting}, which does not hold llama.cpp's shared library, {_LIBRARIES[0]}.")
    return library


def required_library() -> Path:
    """As `find_library`, but raises NumstabError if there is none."""
    library = find_library()
    if library is None:
        raise NumstabError(f"llama.cpp was not found, or was built without its shared library. {HOW_TO_GET_IT}.")
    return library

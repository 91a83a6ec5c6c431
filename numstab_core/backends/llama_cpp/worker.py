"""The process in which llama.cpp runs, since it aborts on a file that it cannot use. All of its C API is used here.

It is run as a script, and imports nothing of numstab's. Each line of its input is a request in JSON: a text to
tokenise, or tokens to run. Each reply is its length in 8 bytes, and then an array of int32 or of float32.
"""

import ctypes
import json
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int8, c_int32, c_uint32, c_void_p
from typing import Any

_AT_ONCE = 512  # tokens, as in llama.cpp's own programs


class _Parameters(ctypes.Structure):
    """Room for llama_model_params or llama_context_params, whose other fields change from one release to the next."""

    _fields_ = (("n_ctx", c_uint32), ("n_batch", c_uint32), ("n_ubatch", c_uint32), ("rest", ctypes.c_uint64 * 128))


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result's type, and then those of the arguments
    "llama_backend_init": (None,),
    "llama_model_default_params": (_Parameters,),
    "llama_context_default_params": (_Parameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Parameters),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, POINTER(c_int32), c_int32, c_bool, c_bool),
    "llama_init_from_model": (c_void_p, c_void_p, _Parameters),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (c_void_p, c_void_p),
}


class _Model:
    def __init__(self, library: str, file: str, most_tokens: int, threads: int) -> None:
        api = self._api = ctypes.CDLL(library)
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(api, name).restype, getattr(api, name).argtypes = result, arguments
        folder = os.path.dirname(library)
        ggml = ctypes.CDLL(os.path.join(folder, "ggml.dll")) if os.name == "nt" else api
        for place in (folder, os.path.join(folder, "..", "bin")):  # some builds load their kernels as plug-ins
            ggml.ggml_backend_load_all_from_path(os.fsencode(place))
        api.llama_backend_init()
        model = api.llama_model_load_from_file(os.fsencode(file), api.llama_model_default_params())
        if not model:
            sys.exit(1)  # it has logged the reason
        self._vocabulary = api.llama_model_get_vocab(model)
        parameters = api.llama_context_default_params()
        parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = most_tokens + 1, _AT_ONCE, _AT_ONCE
        self._context = api.llama_init_from_model(model, parameters)
        if not self._context:
            sys.exit(1)
        api.llama_set_n_threads(self._context, threads, threads)

    def tokens(self, text: str) -> list[bytes]:
        encoded = text.encode()
        room = (c_int32 * (3 * len(encoded) + 8))()
        count = self._api.llama_tokenize(self._vocabulary, encoded, len(encoded), room, len(room), False, True)
        return [bytes(room)[: 4 * count]]

    def logits(self, tokens: list[int]) -> list[bytes]:
        api = self._api
        api.llama_memory_clear(api.llama_get_memory(self._context), True)
        row_bytes = 4 * api.llama_vocab_n_tokens(self._vocabulary)
        pieces = []
        for start in range(0, len(tokens), _AT_ONCE):
            part = tokens[start : start + _AT_ONCE]
            count = len(part)
            batch = _Batch(count, token=(c_int32 * count)(*part), logits=(c_int8 * count)(*[1] * count))
            if api.llama_decode(self._context, batch):
                sys.exit(1)
            pieces.append(ctypes.string_at(api.llama_get_logits(self._context), count * row_bytes))
        return pieces


def _serve(library: str, file: str, most_tokens: str, threads: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever llama.cpp prints goes to its log
    model = _Model(library, file, int(most_tokens), int(threads))
    for line in sys.stdin.buffer:
        request = json.loads(line)
        pieces = model.tokens(request) if isinstance(request, str) else model.logits(request)
        replies.write(sum(map(len, pieces)).to_bytes(8, "little"))
        while pieces:
            replies.write(pieces.pop(0))
        replies.flush()


if __name__ == "__main__":
    _serve(*sys.argv[1:])

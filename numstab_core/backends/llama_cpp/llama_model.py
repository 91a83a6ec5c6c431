"""A GGUF file in llama.cpp, as the engine runs it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.llama_cpp import worker
from numstab_core.backends.llama_cpp.chat_server import Messages, chats_in_llama_cpp
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.engine.executable import Execution, Probe, Recording
from numstab_core.engine.precision import IN_FP32, Precision

_TEXT_ARGUMENTS = {"input_ids", "attention_mask", "token_type_ids", "labels"}
_Ask = Callable[[str | list[int]], NDArray[np.uint8]]


class LlamaCppModel(BackendModel):
    """Runs a file with the llama.cpp whose shared library is given. Only its logits can be seen."""

    def __init__(self, library: Path, file: Path, label: str) -> None:
        self._library = library
        self._file = file
        self._label = label

    def under(self, precision: Precision) -> "LlamaCppModel":
        if precision != IN_FP32:
            raise NumstabError("llama.cpp runs a file in its own types, so it takes no format.")
        return self

    def record(self, batches: Sequence[Batch], probe: Probe) -> Recording:
        raise NumstabError("llama.cpp does not show its ops.")

    def describe_run(self, precision: Precision) -> str:
        return "in llama.cpp"

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        inputs = [_tokens_and_mask(batch) for batch in batches]
        with self._started(max(tokens.shape[1] for tokens, _ in inputs)) as ask:
            for tokens, mask in inputs:
                yield Execution([{"logits": _logits(ask, tokens, mask)}])

    def tokenise(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, with special tokens recognised and none added."""
        with self._started(most_tokens=1) as ask:
            return [ask(text).view(np.int32).tolist() for text in texts]

    def chats(self, conversations: Sequence[Messages]) -> list[str | None]:
        """What the file's chat template makes of each conversation in llama.cpp. None where it fails."""
        return chats_in_llama_cpp(self._library, self._file, conversations)

    @contextmanager
    def _started(self, most_tokens: int) -> Iterator[_Ask]:
        """Start worker.py, and give the function that sends it one request."""
        arguments = [self._library, self._file, most_tokens, torch.get_num_threads()]
        command = [sys.executable, "-I", worker.__file__, *map(str, arguments)]
        with tempfile.TemporaryFile() as log:
            # Threads that spin while they wait would take the cores from the reference, which runs in between.
            environment = {"OMP_WAIT_POLICY": "passive", "GGML_NO_BACKTRACE": "1", **os.environ}
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
            try:
                yield lambda request: self._reply_to(request, process, log)
            finally:
                process.kill()
                process.communicate()

    def _reply_to(self, request: str | list[int], process: Any, log: IO[bytes]) -> NDArray[np.uint8]:
        with suppress(OSError):  # it has ended, which reading shows too
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        length = process.stdout.read(8)
        reply = np.empty(int.from_bytes(length, "little"), np.uint8)
        if len(length) < 8 or process.stdout.readinto(reply) < len(reply):
            process.wait()
            log.seek(0)
            reason = _reason_in(log.read().decode(errors="replace")).replace(str(self._file), self._label)
            raise NumstabError(f"llama.cpp cannot run {self._label}: {reason}")
        return reply


def _reason_in(log: str) -> str:
    """The line of llama.cpp's log that says why it has ended."""
    lines = log.strip().splitlines() or ["it was killed"]
    complaints = (line for line in lines if re.search(r"(?i)error( loading|:)|failed|invalid|assert|unsupported", line))
    return next(complaints, lines[-1]).strip()[:300]


def _tokens_and_mask(batch: Batch) -> tuple[Tensor, Tensor]:
    tokens = batch.kwargs.get("input_ids", next(iter(batch.args), None))
    is_text = isinstance(tokens, Tensor) and tokens.dim() == 2 and not tokens.is_floating_point()
    if not is_text or len(batch.args) > 1 or not batch.kwargs.keys() <= _TEXT_ARGUMENTS:
        raise NumstabError("llama.cpp takes only tokens and their mask. Give texts as the inputs.")
    assert isinstance(tokens, Tensor)
    return tokens, batch.kwargs.get("attention_mask", torch.ones_like(tokens)).bool()


def _logits(ask: _Ask, tokens: Tensor, mask: Tensor) -> Tensor:
    """The logits of a padded batch. Each row runs alone, and its padding gets zeros."""
    rows = [
        torch.from_numpy(ask(row[is_real].tolist()).view(np.float32)) for row, is_real in zip(tokens, mask, strict=True)
    ]
    by_token = (rows[0] if len(rows) == 1 else torch.cat(rows)).view(int(mask.sum()), -1)
    if mask.all():
        return by_token.view(*tokens.shape, -1)
    logits = by_token.new_zeros((*tokens.shape, by_token.shape[1]))
    logits[mask] = by_token
    return logits

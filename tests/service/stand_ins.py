"""Work for a worker process to do in a test."""

import os
import signal
import tempfile
import time

from numstab_core.service.working import handlers


def after(gate, name, *arguments):
    """The real work, once the file `gate` exists. Until then it reports no progress, like a long matmul."""
    gate.with_suffix(".pid").write_text(str(os.getpid()))
    while not gate.exists():
        time.sleep(0.02)
    return getattr(handlers, name)(*arguments)


def killed(*arguments):
    tempfile.mkstemp()
    os.kill(os.getpid(), signal.SIGKILL)


def too_large(*arguments):
    return bytearray(1 << 60)


def crashed(*arguments):
    os.abort()


def mistaken(*arguments):
    print("noise on stdout")
    return {}["key"]

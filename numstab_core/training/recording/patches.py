"""Listens to functions that have no hooks. Any number of recorders share one wrapper, which goes with the last."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

Around = Callable[..., AbstractContextManager[Any]]  # gets a call's arguments, and is entered for that call

_LOCK = threading.Lock()
_LISTENERS: dict[tuple[Any, str], tuple[Callable[..., Any], list[Around]]] = {}


@contextmanager
def listening(owner: Any, name: str, around: Around) -> Iterator[None]:
    """Within this block, run every call of `owner.name` inside the context manager that `around` gives for it."""
    with _LOCK:
        if (owner, name) in _LISTENERS:
            original, listeners = _LISTENERS[owner, name]
        else:
            original = getattr(owner, name)
            listeners = []
            _LISTENERS[owner, name] = (original, listeners)
            setattr(owner, name, _wrapped(original, listeners))
        listeners.append(around)
    try:
        yield
    finally:
        with _LOCK:
            listeners.remove(around)
            is_outermost = getattr(getattr(owner, name), "__wrapped__", None) is original  # or another wraps it
            if is_outermost and not listeners:
                setattr(owner, name, original)
                del _LISTENERS[owner, name]


def _wrapped(original: Callable[..., Any], listeners: list[Around]) -> Callable[..., Any]:
    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for around in list(listeners):
                stack.enter_context(around(*args, **kwargs))
            return original(*args, **kwargs)

    return wrapper

"""Module names as paths: `a.b` is inside `a`, and the model itself is the empty name."""

from collections.abc import Collection, Iterator


def inside(name: str, outer: str) -> bool:
    """Whether the module is `outer` or a part of it."""
    return not outer or name == outer or name.startswith(f"{outer}.")


def lineage(name: str) -> Iterator[str]:
    """The module, then each that holds it, up to the model itself."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def outermost(name: str, among: Collection[str]) -> str | None:
    """The outermost of the modules `among` that is this module or holds it, if any."""
    return next((outer for outer in reversed(list(lineage(name))) if outer in among), None)

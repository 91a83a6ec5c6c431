"""Module names as paths: `a.b` is inside `a`, and the model itself is the empty name."""

from collections.abc import Collection, Iterator


def inside(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")


def lineage(name: str) -> Iterator[str]:
    """The module, then each that holds it, up to the model itself."""
    yield name
    while name:
        yield (name := name.rpartition(".")[0])


def outermost(name: str, among: Collection[str]) -> str | None:
    return next((outer for outer in reversed(list(lineage(name))) if outer in among), None)

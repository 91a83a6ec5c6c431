"""Pairs up the tensors of two checkpoints by name, looking past the wrappers that training code adds."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.llama_cpp import as_in_transformers
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.rounding import widen
from numstab_core.results.details import Unmatched
from numstab_core.rules import patterns
from numstab_core.rules.pairs import OTHER_SHAPE

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES_TRIED = 8
_OTHER_COPY = re.compile(r"(?<![a-z])(?:ema|swa|teacher)(?![a-z])")  # which loses a tie with the model itself


@dataclass(frozen=True)
class Pair:
    reference: Tensor
    candidate: Tensor

    @property
    def name(self) -> str:
        return self.reference.name

    @property
    def size(self) -> int:
        return self.reference.size

    @property
    def nbytes(self) -> int:
        """Of both sides, and as much again for the copies that a mask needs."""
        return 2 * (self.reference.nbytes + self.candidate.nbytes)

    def read(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return widen(self.reference.read(start, stop)), widen(self.candidate.read(start, stop))

    def how_it_differs(self) -> str:
        if not self.size == self.candidate.size <= patterns.MOST_VALUES:
            return ""
        same = _without_a_batch(self.reference.shape) == _without_a_batch(self.candidate.shape)
        x, y = self.read(0, self.size)
        return patterns.how_it_differs(
            x.reshape(self.reference.shape), y.reshape((self.reference if same else self.candidate).shape)
        )


def parse_map(given: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    """From a mapping, or from lines such as `h.=layers.`."""
    if isinstance(given, Mapping):
        pairs = [(str(old), "=", str(new)) for old, new in given.items()]
    else:
        pairs = [line.partition("=") for line in ([given] if isinstance(given, str) else given or ()) if line.strip()]
    if wrong := next((pair for pair in pairs if not pair[1] or not (pair[0] + pair[2]).strip()), None):
        raise NumstabError(
            f"{''.join(wrong)!r} should be OLD=NEW: a part of one side's names, and what the other has there."
        )
    return {old.strip(): new.strip() for old, _, new in pairs}


def check_renames(renames: Mapping[str, str], names: Collection[str]) -> None:
    if idle := [old for old in renames if not any(old in name for name in names)]:
        raise NumstabError(f"The map replaces {idle[0]!r}, which is in no name on either side.")


def mapped_names(ours: Iterable[str], theirs: Collection[str], renames: Mapping[str, str]) -> dict[str, str]:
    """The partner of each of our names that has one, once either side's names have gone through `renames`."""

    def renamed(name: str) -> str:
        for old, new in renames.items():
            name = name.replace(old, new) if old else new + name
        return name

    forwards = {name: renamed(name) for name in ours}
    backwards = {renamed(name): name for name in theirs}
    found = (
        {n: new for n, new in forwards.items() if new in theirs},
        {n: backwards[n] for n in forwards if n in backwards},
    )
    return max(found, key=len)


def match(
    reference: Checkpoint, candidate: Checkpoint, renames: Mapping[str, str]
) -> tuple[list[Pair], list[Unmatched]]:
    """By the same name, after `renames`; then without wrappers; then without the leading parts that pair up most."""
    reference = as_in_transformers(reference, candidate.tensors)
    candidate = as_in_transformers(candidate, reference.tensors)
    left, right = reference.tensors | reference.ties, candidate.tensors | candidate.ties
    check_renames(renames, [*left, *right])
    partners = mapped_names(left, right, renames)
    for prefixes in (False, True):
        taken = set(partners.values())
        ours, theirs = _unwrapped(n for n in left if n not in partners), _unwrapped(n for n in right if n not in taken)
        choices = product(_prefixes(ours), _prefixes(theirs)) if prefixes and not partners else [("", "")]
        in_order = sorted(choices, key=lambda choice: _OTHER_COPY.search("".join(choice)) is not None)
        best = max([_partners(ours, theirs, *choice) for choice in in_order], key=len)
        partners |= best
    if len(left) == len(right) == 1:
        partners = dict(zip(left, right, strict=True))

    pairs: dict[object, Pair] = {}
    unmatched = []
    for name in filter(partners.__contains__, left):
        pair = Pair(left[name], right[partners[name]])
        if _without_a_batch(pair.reference.shape) == _without_a_batch(pair.candidate.shape):
            pairs.setdefault((pair.reference.identity, pair.candidate.identity), pair)  # tied on both sides: once
        else:
            shapes = f"{list(pair.reference.shape)} in the reference, {list(pair.candidate.shape)} in the candidate"
            unmatched.append(Unmatched(name, f"{OTHER_SHAPE} {shapes}. {pair.how_it_differs()}".strip(". ")))
    for side, tensors, matched, other in (
        ("reference", left, partners, candidate),
        ("candidate", right, partners.values(), reference),
    ):
        covered = {tensors[name].identity for name in matched}
        unread = {entry.name: f"on the other side it is skipped: {entry.reason}" for entry in other.skipped}
        missing = (name for name, tensor in tensors.items() if tensor.identity not in covered)
        unmatched += [Unmatched(name, unread.get(name, f"only in the {side}")) for name in missing]
    return list(pairs.values()), unmatched


def _without_a_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_a_batch(shape[1:]) if shape[:1] == (1,) else shape


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Each name by its plain form, unless two share one."""
    plain = {name: without_wrappers(name) for name in names}
    uses = Counter(plain.values())
    return {short: name for name, short in plain.items() if uses[short] == 1}


def _prefixes(names: dict[str, str]) -> list[str]:
    """The commonest leading parts, such as `state_dict.model.`. A number ends them: layer 0 is not layer 1."""
    found = (re.match(rf"(?:(?!\d+\.)[^./]+[./]){{{depth}}}(?=[^.]+\.)", name) for name in names for depth in (1, 2, 3))
    return ["", *(prefix for prefix, _ in Counter(start[0] for start in found if start).most_common(_PREFIXES_TRIED))]


def _partners(ours: dict[str, str], theirs: dict[str, str], our_prefix: str, their_prefix: str) -> dict[str, str]:
    renamed = {
        their_prefix + short.removeprefix(our_prefix): name
        for short, name in ours.items()
        if short.startswith(our_prefix)
    }
    return {name: theirs[short] for short, name in renamed.items() if short in theirs}

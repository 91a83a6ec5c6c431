"""Pairs up the tensors of two checkpoints by name, looking past the wrappers that training code adds."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.llama_cpp.as_in_transformers import as_in_transformers
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.numerics.rounding import widen
from numstab_core.results.details import Unmatched
from numstab_core.rules import patterns
from numstab_core.tensors.naming import without_wrappers

_PREFIXES_TRIED = 8
_OTHER_COPY = re.compile(r"(?<![a-z])(?:ema|swa|teacher)(?![a-z])")  # which loses a tie with the model itself


@dataclass(frozen=True)
class TensorPair:
    """A reference tensor and the candidate's tensor that it is compared with."""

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
        """The memory that comparing them takes: both sides, and as much again for the copies that a mask needs."""
        return 2 * (self.reference.nbytes + self.candidate.nbytes)

    def read(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return widen(self.reference.read(start, stop)), widen(self.candidate.read(start, stop))

    def how_it_differs(self) -> str:
        """Describe a pattern in the difference, such as a transpose. Empty if there is none, or they are too large."""
        if self.size != self.candidate.size or self.size > patterns.MOST_VALUES:
            return ""
        same_shape = _without_a_batch(self.reference.shape) == _without_a_batch(self.candidate.shape)
        candidate_shape = self.reference.shape if same_shape else self.candidate.shape
        reference, candidate = self.read(0, self.size)
        return patterns.how_it_differs(reference.reshape(self.reference.shape), candidate.reshape(candidate_shape))


def parse_map(given: Mapping[str, str] | Iterable[str] | None) -> dict[str, str]:
    """Parse the replacements for parts of names, from a mapping or from lines such as `h.=layers.`."""
    if isinstance(given, Mapping):
        replacements = [(str(old), "=", str(new)) for old, new in given.items()]
    else:
        lines = [given] if isinstance(given, str) else given
        replacements = [line.partition("=") for line in lines or () if line.strip()]
    for old, equals, new in replacements:
        if not equals or not (old + new).strip():
            raise NumstabError(
                f"{old + equals + new!r} should be OLD=NEW: a part of one side's names, and what the other has there."
            )
    return {old.strip(): new.strip() for old, _, new in replacements}


def check_renames(renames: Mapping[str, str], names: Collection[str]) -> None:
    """Raise NumstabError if a replacement applies to none of the names."""
    for old in renames:
        if not any(old in name for name in names):
            raise NumstabError(f"The map replaces {old!r}, which is in no name on either side.")


def mapped_names(ours: Iterable[str], theirs: Collection[str], renames: Mapping[str, str]) -> dict[str, str]:
    """The partner of each of our names that has one, once either side's names have gone through `renames`."""

    def renamed(name: str) -> str:
        for old, new in renames.items():
            name = name.replace(old, new) if old else new + name
        return name

    forwards = {name: renamed(name) for name in ours}
    backwards = {renamed(name): name for name in theirs}
    by_renaming_ours = {name: new for name, new in forwards.items() if new in theirs}
    by_renaming_theirs = {name: backwards[name] for name in forwards if name in backwards}
    return max(by_renaming_ours, by_renaming_theirs, key=len)


def match_tensors(
    reference: Checkpoint, candidate: Checkpoint, renames: Mapping[str, str]
) -> tuple[list[TensorPair], list[Unmatched]]:
    """Pair up the tensors of two checkpoints.

    Returns the pairs, and the tensors that have no partner of their shape.
    """
    reference = as_in_transformers(reference, candidate.tensors)
    candidate = as_in_transformers(candidate, reference.tensors)
    left, right = reference.tensors | reference.ties, candidate.tensors | candidate.ties
    if not all(any(tensor.is_in_code for tensor in side.values()) for side in (left, right)):  # one is only weights
        left, right = (
            {name: tensor for name, tensor in side.items() if not tensor.is_in_code} or side for side in (left, right)
        )
    check_renames(renames, [*left, *right])
    partners = match_names(left, right, renames)

    pairs: dict[object, TensorPair] = {}
    unmatched = []
    for name in filter(partners.__contains__, left):
        pair = TensorPair(left[name], right[partners[name]])
        if _without_a_batch(pair.reference.shape) == _without_a_batch(pair.candidate.shape):
            pairs.setdefault((pair.reference.identity, pair.candidate.identity), pair)  # tied on both sides: once
        else:
            shapes = f"{list(pair.reference.shape)} in the reference, {list(pair.candidate.shape)} in the candidate"
            unmatched.append(Unmatched(name, f"its shape is {shapes}. {pair.how_it_differs()}".strip(". ")))
    for side, tensors, matched, other in (
        ("reference", left, partners, candidate),
        ("candidate", right, partners.values(), reference),
    ):
        covered = {tensors[name].identity for name in matched}
        unread = {entry.name: f"on the other side it is skipped: {entry.reason}" for entry in other.skipped}
        missing = (name for name, tensor in tensors.items() if tensor.identity not in covered)
        unmatched += [Unmatched(name, unread.get(name, f"only in the {side}")) for name in missing]
    return list(pairs.values()), unmatched


def match_names(left: Collection[str], right: Collection[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Match by the same name after `renames`, then without wrappers, then without the prefixes that pair up most."""
    if len(left) == len(right) == 1:
        return dict(zip(left, right, strict=True))
    partners = mapped_names(left, right, renames)
    for may_drop_prefixes in (False, True):
        taken = set(partners.values())
        ours = _unwrapped(name for name in left if name not in partners)
        theirs = _unwrapped(name for name in right if name not in taken)
        prefix_pairs = [("", "")]
        if may_drop_prefixes and not partners:
            prefix_pairs = list(product(_prefixes(ours), _prefixes(theirs)))
            prefix_pairs.sort(key=lambda prefixes: _OTHER_COPY.search("".join(prefixes)) is not None)
        matchings = [_partners(ours, theirs, our_prefix, their_prefix) for our_prefix, their_prefix in prefix_pairs]
        best = max(matchings, key=len)
        partners |= best
    return partners


def _without_a_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape without its leading axes of length 1."""
    return _without_a_batch(shape[1:]) if shape[:1] == (1,) else shape


def _unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Each name by its plain form, unless two share one."""
    plain = {name: without_wrappers(name) for name in names}
    uses = Counter(plain.values())
    return {short: name for name, short in plain.items() if uses[short] == 1}


def _prefixes(names: dict[str, str]) -> list[str]:
    """The commonest leading parts, such as `state_dict.model.`. A number ends them: layer 0 is not layer 1."""
    starts = (
        re.match(rf"(?:(?!\d+\.)[^./]+[./]){{{depth}}}(?=[^.]+\.)", name) for name in names for depth in (1, 2, 3)
    )
    return ["", *(prefix for prefix, _ in Counter(start[0] for start in starts if start).most_common(_PREFIXES_TRIED))]


def _partners(ours: dict[str, str], theirs: dict[str, str], our_prefix: str, their_prefix: str) -> dict[str, str]:
    """Pair the names that are the same once our prefix is swapped for theirs."""
    renamed = {
        their_prefix + short.removeprefix(our_prefix): name
        for short, name in ours.items()
        if short.startswith(our_prefix)
    }
    return {name: theirs[short] for short, name in renamed.items() if short in theirs}

"""Fetches a model from the Hugging Face Hub into its usual cache, choosing the files from the repository's listing."""

import glob
import io
import json
import mimetypes
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import quote, unquote

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources import variants
from numstab_core.files.sources.loader_files import PIPELINE_INDEX
from numstab_core.results.skipped import Skipped

# "model" is what from_pretrained reads: the config, and the weights beside it.
Scope = Literal["config", "model", "everything"]

_NAME = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repo>(?:{_NAME}/)?{_NAME})(?:@(?P<revision>\w[\w./-]*))?", re.ASCII)
_URL = re.compile(
    rf"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<repo>(?:{_NAME}/)??{_NAME})"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>refs/(?:pr|convert)/[^/?#]+|[^/?#]+)(?:/(?P<path>[^?#]*))?)?/?(?:[?#].*)?",
    re.ASCII,
)
_LARGEST_COMPANION = 100 << 20  # the largest tokenizers are a third of this
_STEP_CONFIG = re.compile(r"\d+_\w+/config\.json")  # such as a sentence-transformers model's pooling
_OF_DIFFUSERS = (PIPELINE_INDEX, "diffusion_pytorch_model")
_MEDIA = ("image/", "audio/", "video/", "text/html", "application/pdf")
_WAIT_IF_CACHED, _LONGEST_WAIT = 5, 60  # seconds, for the Hub's first answer
_RETRY_SECONDS = 60  # one command looks a model up several times, and should wait for a silent Hub only once
_retry_after: dict[str, float] = {}  # by repository, on the monotonic clock


@dataclass(frozen=True)
class Address:
    """A repository on the Hub, or a file or a folder in one."""

    repo: str
    revision: str | None = None
    path: str = ""  # of a file or a folder within the repository

    def __str__(self) -> str:
        """As `parse` reads it."""
        if not self.path:
            return f"{self.repo}@{self.revision}" if self.revision else self.repo
        return f"hf.co/{self.repo}/blob/{quote(self.revision or 'main', safe='')}/{quote(self.path)}"


@dataclass(frozen=True)
class HubSnapshot:
    """Where an Address lies on disk, once it has been fetched."""

    path: Path
    left_out: tuple[Skipped, ...] = ()  # what the repository has and the cache has not


def parse(text: str) -> Address | None:
    """Reads `org/name`, `org/name@revision`, or the address of a repository, folder or file as a browser shows it."""
    found = _URL.fullmatch(text.strip())
    if found:
        revision = unquote(found["revision"]) if found["revision"] else None
        return Address(found["repo"], revision, unquote(found["path"] or "").strip("/"))
    found = _ID.fullmatch(text)
    if found and not text.lower().endswith((*SUFFIXES, ".json", ".numstab", ".zip")):
        return Address(found["repo"], found["revision"])
    return None


def looks_like_id(text: str) -> bool:
    return parse(text) is not None


def download(
    text: str, progress: Progress, scope: Scope = "everything", subfolders: Collection[str] = ()
) -> HubSnapshot:
    """Fetch the files that `scope` asks for, from these `subfolders` too. If the Hub is down, a cached copy will do."""
    from huggingface_hub import snapshot_download  # imported here, as it takes longer than most scans

    address = parse(text) or Address(text)
    progress(0, f"Looking up {text}")
    with _explained(text):
        listing = _listing(address)
        if listing.sizes is None:
            assert listing.cached
            return _unlisted(address, listing.cached)
        is_file = address.path in listing.sizes
        folder = PurePosixPath(address.path).parent if is_file else PurePosixPath(address.path)
        sizes = {
            str(path.relative_to(folder)): size
            for name, size in listing.sizes.items()
            if folder in (path := PurePosixPath(name)).parents
        }
        if not sizes:
            raise NumstabError(f"{address.repo} has no file or folder called {address.path}.")
        wanted = _wanted(text, sizes, PurePosixPath(address.path).name if is_file else None, scope, subfolders)
        if listing.cached:
            root = listing.cached
            _check_cached(text, root / folder, wanted)
        else:
            patterns = [glob.escape(str(folder / name)) for name in wanted]
            relay = _relay(progress, f"Downloading {text}")
            root = Path(
                snapshot_download(address.repo, revision=address.revision, allow_patterns=patterns, tqdm_class=relay)
            )
    local = root / address.path
    not_wanted = {name: size for name, size in sizes.items() if name not in wanted}
    return HubSnapshot(local, () if is_file else tuple(_not_fetched(local, not_wanted, variants.choose(sizes))))


def names_in(text: str) -> list[str]:
    """The files of a repository, or of one of its folders."""
    address = parse(text) or Address(text)
    with _explained(text):
        listing = _listing(address)
    if listing.sizes is None:
        assert listing.cached
        paths = [PurePosixPath(path.relative_to(listing.cached)) for path in listing.cached.rglob("*")]
    else:
        paths = list(map(PurePosixPath, listing.sizes))
    return [str(path.relative_to(address.path)) for path in paths if path.is_relative_to(address.path)]


@dataclass(frozen=True)
class _Listing:
    sizes: dict[str, int] | None  # of each file; None if only the cache could be asked, and it has no listing
    cached: Path | None = None  # the snapshot to use as it is, if the Hub has failed


def _listing(address: Address) -> _Listing:
    """Ask the Hub for a repository's files. Whatever keeps it from answering, the cache is asked instead."""
    from huggingface_hub import constants, errors

    cached = _cached_snapshot(address)
    if cached and time.monotonic() < _retry_after.get(address.repo, 0):
        return _Listing(_cached_sizes(address), cached)
    try:
        seconds = min(constants.HF_HUB_ETAG_TIMEOUT, _WAIT_IF_CACHED if cached else _LONGEST_WAIT)
        return _Listing(_sizes_on_the_hub(address, seconds))
    except Exception as error:
        if not cached or isinstance(error, errors.RevisionNotFoundError) or not _is_from_fetching(error):
            raise
    _retry_after[address.repo] = time.monotonic() + _RETRY_SECONDS
    return _Listing(_cached_sizes(address), cached)


def _sizes_on_the_hub(address: Address, seconds: float) -> dict[str, int]:
    """The size of each file. The library would wait for ever, so it asks in a thread that can be left behind."""
    import huggingface_hub

    answer: Future[dict[str, int]] = Future()

    def ask() -> None:
        try:
            # This request fails at once on a busy Hub, where the listing would retry for half a minute.
            commit = huggingface_hub.model_info(address.repo, revision=address.revision, timeout=seconds).sha
            known = _cached_sizes(Address(address.repo, commit))
            answer.set_result(
                known or _sizes(huggingface_hub.list_repo_tree(address.repo, revision=commit, recursive=True))
            )
        except Exception as error:  # which is raised again below
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(seconds)


def _cached_snapshot(address: Address) -> Path | None:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            address.repo, revision=address.revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(folder)


def _cached_sizes(address: Address) -> dict[str, int] | None:
    import huggingface_hub
    from huggingface_hub import errors

    if not hasattr(huggingface_hub, "get_cached_repo_tree"):  # older releases keep no listings
        return None
    try:
        return _sizes(huggingface_hub.get_cached_repo_tree(address.repo, revision=address.revision))
    except errors.CachedRepoTreeNotFoundError:
        return None


def _sizes(entries: Iterable[Any]) -> dict[str, int]:
    from huggingface_hub.hf_api import RepoFile

    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _check_cached(text: str, folder: Path, wanted: list[str]) -> None:
    """Another program may have cached a model without its card or licence, but all its weights must be there."""
    for name in wanted:
        if not variants.is_companion(name) and not (folder / name).is_file():
            raise NumstabError(
                f"{text} could not be fetched from the Hugging Face Hub, and the cache lacks {name}. Try again later."
            )


def _is_from_fetching(error: Exception) -> bool:
    """By its release, huggingface_hub uses requests, whose errors are OSErrors, or httpx or httpx2.

    A proxy may also answer with a page of its own, which is not JSON.
    """
    return isinstance(error, OSError | json.JSONDecodeError) or any(
        kind.__name__ == "HTTPError" for kind in type(error).__mro__
    )


def _unlisted(address: Address, cached: Path) -> HubSnapshot:
    """What another program has cached. A model of several folders may be there only in part."""
    path = cached / address.path
    if path.is_file() or (path / "config.json").is_file():
        return HubSnapshot(path)
    reason = "left out: whatever is not in the cache, since the Hub could not be reached for a listing"
    return HubSnapshot(path, (Skipped(address.repo, reason, unread=1),))


def _wanted(text: str, sizes: dict[str, int], file: str | None, scope: Scope, subfolders: Collection[str]) -> list[str]:
    choice = variants.choose(sizes)
    weights = variants.with_its_parts(file, sizes) if file else choice.chosen
    if not weights:
        raise NumstabError(
            f"{text} has no weights under the usual names. Download the file that you mean, and open that."
        )
    if scope == "model" and not file and any(name.startswith(_OF_DIFFUSERS) for name in sizes):
        # A whole checkpoint in one file is for other programs.
        weights = [name for name in weights if "/" in name or name.startswith(_OF_DIFFUSERS)]
    passed_over = {*choice.copies, *choice.earlier}
    companions = [
        name
        for name, size in sizes.items()
        if variants.is_companion(name) and size <= _LARGEST_COMPANION and name not in passed_over
    ]
    wanted = companions if scope == "config" else weights + companions
    return [
        name
        for name in wanted
        if name.rpartition("/")[0] in ("", *subfolders)
        or _STEP_CONFIG.fullmatch(name)
        or (scope == "everything" and not file)
    ]


def _not_fetched(folder: Path, sizes: dict[str, int], choice: variants.FileChoice) -> Iterator[Skipped]:
    copies = set(choice.copies)
    for name, size in sizes.items():
        is_media = (mimetypes.guess_type(name)[0] or "").startswith(_MEDIA)
        if (folder / name).exists() or is_media or "/." in f"/{name}":
            continue
        if name in copies:
            yield Skipped(name, "left out: the repository has the same model in another file")
        elif name in choice.earlier:
            yield Skipped(
                name, "left out: a training checkpoint beside the final model; open it by itself", unread=size
            )
        elif not PurePosixPath(name).name.startswith("events.out.tfevents"):
            yield Skipped(name, "left out: not fetched, as its name is not one of weights", unread=size)


def _relay(progress: Progress, message: str) -> Any:
    """A progress bar class that draws nothing, and reports the bytes to `progress`."""
    from tqdm import tqdm

    class Relay(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self.unit == "B" and self.total:
                progress(min(self.n / self.total, 1), message)

    return Relay


@contextmanager
def _explained(text: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise NumstabError(f"{text} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise NumstabError(f"{text} names a branch, tag or commit that the repository does not have.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NumstabError(
            f"{text} is neither a file or folder here nor a model on the Hugging Face Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:
        if not _is_from_fetching(error):
            raise
        raise NumstabError(
            f"{text} is not a file or folder here, and it could not be fetched from the Hugging Face Hub: "
            f"{next(iter(str(error).strip().splitlines()), type(error).__name__)}"
        ) from error

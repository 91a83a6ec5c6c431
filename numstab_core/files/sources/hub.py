"""Fetches a model from the Hugging Face Hub into its usual cache, choosing the files from the repository's listing."""

import glob
import io
import mimetypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import quote, unquote

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources import variants
from numstab_core.results.run import Skipped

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
_MEDIA = ("image/", "audio/", "video/", "text/html", "application/pdf")


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    path: str = ""  # of a file or a folder within the repository

    def __str__(self) -> str:
        """As `parse` reads it."""
        if not self.path:
            return self.repo + f"@{self.revision}" * bool(self.revision)
        return f"hf.co/{self.repo}/blob/{quote(self.revision or 'main', safe='')}/{quote(self.path)}"


@dataclass(frozen=True)
class Snapshot:
    path: Path
    left_out: tuple[Skipped, ...] = ()  # what the repository has and the cache has not


def parse(text: str) -> Address | None:
    """Reads `org/name`, `org/name@revision`, or the address of a repository, folder or file as a browser shows it."""
    if found := _URL.fullmatch(text.strip()):
        revision = unquote(found["revision"]) if found["revision"] else None
        return Address(found["repo"], revision, unquote(found["path"] or "").strip("/"))
    if (found := _ID.fullmatch(text)) and not text.lower().endswith((*SUFFIXES, ".json", ".numstab", ".zip")):
        return Address(found["repo"], found["revision"])
    return None


def looks_like_id(text: str) -> bool:
    return parse(text) is not None


def download(text: str, progress: Progress, scope: Scope = "everything") -> Snapshot:
    """Without a network, a cached copy will do."""
    from huggingface_hub import snapshot_download  # imported here, as it takes longer than most scans

    address = parse(text) or Address(text)
    progress(0, f"Looking up {text}")
    with _explained(text):
        sizes = _listing(address)
        if sizes is None:
            return _unlisted(address)
        folder = PurePosixPath(address.path).parent if address.path in sizes else PurePosixPath(address.path)
        sizes = {
            str(path.relative_to(folder)): size
            for name, size in sizes.items()
            if folder in (path := PurePosixPath(name)).parents
        }
        if not sizes:
            raise NumstabError(f"{address.repo} has no file or folder called {address.path}.")
        file = PurePosixPath(address.path).name if folder != PurePosixPath(address.path) else None
        wanted = _wanted(text, sizes, file, scope)
        root = snapshot_download(
            address.repo,
            revision=address.revision,
            allow_patterns=[glob.escape(str(folder / name)) for name in wanted],
            tqdm_class=_relay(progress, f"Downloading {text}"),
        )
    local = Path(root, address.path)
    return Snapshot(local, () if file else tuple(_not_fetched(local, sizes)))


def names_in(text: str) -> list[str]:
    """The files of a repository, or of one of its folders. Without a network, none may be known."""
    address = parse(text) or Address(text)
    with _explained(text):
        paths = map(PurePosixPath, _listing(address) or ())
    return [str(path.relative_to(address.path)) for path in paths if path.is_relative_to(address.path)]


def _listing(address: Address) -> dict[str, int] | None:
    """The size of each file. None if the Hub cannot be reached and the cache has no listing."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.hf_api import RepoFile

    try:
        entries = list(huggingface_hub.list_repo_tree(address.repo, revision=address.revision, recursive=True))
    except Exception as error:
        if isinstance(error, errors.HfHubHTTPError) or not _is_from_fetching(error):
            raise
        if not hasattr(huggingface_hub, "get_cached_repo_tree"):  # older releases keep no listings
            return None
        try:
            entries = list(huggingface_hub.get_cached_repo_tree(address.repo, revision=address.revision))
        except errors.CachedRepoTreeNotFoundError:
            return None
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _is_from_fetching(error: Exception) -> bool:
    """By its release, huggingface_hub uses requests, whose errors are OSErrors, or httpx or httpx2."""
    return isinstance(error, OSError) or any(kind.__name__ == "HTTPError" for kind in type(error).__mro__)


def _unlisted(address: Address) -> Snapshot:
    """What another program has cached. A model of several folders may be there only in part."""
    from huggingface_hub import snapshot_download

    path = Path(snapshot_download(address.repo, revision=address.revision, local_files_only=True), address.path)
    if path.is_file() or (path / "config.json").is_file():
        return Snapshot(path)
    reason = "left out: whatever is not in the cache, since the Hub could not be reached for a listing"
    return Snapshot(path, (Skipped(address.repo, reason, unread=1),))


def _wanted(text: str, sizes: dict[str, int], file: str | None, scope: Scope) -> list[str]:
    choice = variants.choose(sizes)
    weights = variants.with_its_parts(file, sizes) if file else choice.chosen
    if not weights:
        raise NumstabError(
            f"{text} has no weights under the usual names. Download the file that you mean, and open that."
        )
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
        if "/" not in name or _STEP_CONFIG.fullmatch(name) or (scope == "everything" and not file)
    ]


def _not_fetched(folder: Path, sizes: dict[str, int]) -> Iterator[Skipped]:
    choice = variants.choose(sizes)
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

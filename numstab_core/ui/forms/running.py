"""Runs a model as a background job. torch is loaded by the first such job, not by the app."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue
from numstab_core.ui.forms import opening
from numstab_core.ui.state import jobs, session
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.state.uploads import scratch_folder, store_uploads, taking, uploader_key

if TYPE_CHECKING:
    from numstab_core.models.loading.subject import Subject

RUN, GALLERY = "run:", "gallery:"
PREFIXES = (RUN, GALLERY)
PROMPTS = "Prompts, one on each line"


@dataclass(frozen=True)
class Request:
    """A model and its inputs, as a form or an address gave them."""

    place: str = ""  # a hub id, a folder, the example or an exhibit; unused if there are files
    files: Sequence[UploadedFile] = ()
    text: str = ""
    target: str = ""
    image: UploadedFile | None = None
    backward: bool = False
    device: str = "cpu"
    apart: bool = False  # each line of the text is a batch of its own
    with_built_in: bool = False  # or else the text is one batch, and the built-in ones follow
    stored: TemporaryDirectory[str] | None = None  # an earlier upload that holds the model, which `place` then names

    @property
    def uploads(self) -> list[UploadedFile]:
        return [*self.files, *filter(None, [self.image])]


def build(request: Request, access: Access, progress: Progress) -> "Subject":
    progress(0, "Loading torch")
    from numstab_core.backends.torch.isolation import ONE_AT_A_TIME
    from numstab_core.examples import gallery, transformer
    from numstab_core.models.loading import pretrained
    from numstab_core.models.tasks.task import Prompt

    request = _with_files_stored(request, progress)
    place, label = request.place, None
    folder: Path | str
    with TemporaryDirectory(prefix="numstab-") as scratch, ONE_AT_A_TIME:
        if request.stored:
            folder, label = Path(request.stored.name), place
        elif place == opening.EXAMPLE:
            return transformer.example_subject(request.apart)
        elif place.removeprefix(GALLERY) in gallery.GALLERY and place.startswith(GALLERY):
            return gallery.GALLERY[place.removeprefix(GALLERY)].subject(catalogue.EXAMPLES[place].title)
        elif not place:
            raise NumstabError("Give a Hugging Face id or a folder, or upload a model's config and weights.")
        elif ".py:" in place or place.endswith(".py"):
            raise NumstabError(
                "The dashboard runs no code of yours. Use `numstab trace` for that, and open its results."
            )
        else:
            folder = access.resolve(place)
            if isinstance(folder, Path) and access.root:
                access.check_all(folder.rglob("*"))
        image = store_uploads([request.image], Path(scratch), progress)[0] if request.image else None
        by_line = request.apart and not request.with_built_in
        text = list(filter(str.strip, request.text.splitlines())) if by_line else request.text.strip()
        choices = request.backward, request.apart, request.with_built_in
        prompt = Prompt(text or None, request.target.strip() or None, image, *choices)
        return pretrained.load(folder, prompt, progress, label)


def _with_files_stored(request: Request, progress: Progress) -> Request:
    """So that an uploaded model can be fixed or tested after its run."""
    if not request.files:
        return request
    with scratch_folder() as scratch:
        store_uploads(request.files, Path(scratch.name), progress)
    return replace(request, place="uploaded model", files=(), stored=scratch)


def start(request: Request, from_address: bool = False) -> None:
    access = Access()

    def work(progress: Progress) -> list[Opened]:
        kept = _with_files_stored(request, progress)
        subject = build(kept, access, progress)
        from numstab_core.models.tracing.survey import survey

        variants = survey(subject, request.device, request.backward, progress)
        opened = Opened(
            next(iter(variants.values())),
            variants=variants,
            model=opening.UPLOADED if kept.stored else request.place,
            inputs={"text": request.text, "target": request.target, "image": request.image},
            scratch=kept.stored,
        )
        if request != Request(request.place):  # an address cannot repeat it
            return [opened]
        return [replace(opened, address=request.place if request.place.startswith(GALLERY) else RUN + request.place)]

    def done(opened: list[Opened]) -> None:
        session.add(opened)
        if not from_address:  # show the worst, not the cell chosen for another model
            st.session_state["variant"] = next(iter(opened[0].variants))

    jobs.start("Starting", work, taking(request.uploads, done))


def open_address(address: str) -> None:
    start(Request(address.removeprefix(RUN)), from_address=True)


def request_for(opened: Opened) -> Request:
    """The model behind a scan or a run, with the inputs of that run."""
    request = Request(opened.model or "", with_built_in=bool(opened.inputs.get("text")), **opened.inputs)
    return (
        replace(request, place=opened.run.source, stored=opened.scratch)
        if opened.model == opening.UPLOADED
        else request
    )


def request_form(key: str, action: str, more: Callable[[], None] | None = None, apart: bool = False) -> Request | None:
    """The form for a Hugging Face model and its inputs. Returns them when it is sent.

    `more` draws further choices in place of those for a trace.
    """
    with st.form(key, border=False):
        model, inputs = st.columns(2, gap="large")
        label = "Hugging Face id or folder" if Access().local_paths else "Hugging Face id"
        place = model.text_input(label, placeholder="google/flan-t5-small", key=f"{key}_place")
        files = model.file_uploader(
            "Or its config, tokenizer and weights", accept_multiple_files=True, key=uploader_key(f"{key}_files")
        )
        label, hint = (PROMPTS, "Six built-in sentences") if apart else ("Text", "A built-in sentence")
        text = inputs.text_area(label, placeholder=hint, height=68, key=f"{key}_text")
        target = inputs.text_input(
            "Target, for a seq2seq model", placeholder="The model's own answer", key=f"{key}_target"
        )
        image = inputs.file_uploader("Image or tensor, for a vision model", key=uploader_key(f"{key}_image"))
        if more:
            more()
        with (st if more else model).container(horizontal=True, vertical_alignment="center"):
            sent = st.form_submit_button(action, type="primary")
            backward = not more and st.checkbox("Gradients too", key=f"{key}_backward")
            device = "cuda" if not more and st.checkbox("On the GPU", key=f"{key}_cuda") else "cpu"
    return (
        Request(opening.typed_place(place), files or (), text, target, image, backward, device, apart) if sent else None
    )


def choose_model() -> None:
    """Every way to get a model run, a tab each."""
    from_hub, examples, own = st.tabs(
        ["Hugging Face model", "Examples", "Your own module"], key="model_tab", on_change="rerun"
    )
    with from_hub:
        if request := request_form("model", "Run"):
            start(request)
            st.rerun()
        st.button("Run the example", icon=":material/science:", on_click=start, args=(Request(opening.EXAMPLE),))
    if examples.open:
        with examples, st.grid(3, min_column_width=240):
            for address in catalogue.EXHIBITS:
                exhibit = catalogue.EXAMPLES[address]
                with st.container(border=True, gap="xsmall", height="stretch"):
                    st.button(
                        exhibit.title,
                        icon=":material/play_arrow:",
                        type="tertiary",
                        on_click=start,
                        args=(Request(address),),
                    )
                    st.caption(exhibit.story)
    with own:
        st.write(
            "The dashboard runs no code of yours. Run this where the model lives, and upload the file on the home page."
        )
        st.code(
            'import numstab_core as ns\nrun = ns.trace(model, inputs, format="fp16", '
            'recipe="cast")\nrun.save("model.numstab")'
        )

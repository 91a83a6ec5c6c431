"""What Trade-offs asks of each kind of file, and what the kinds share."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import streamlit as st

from numstab_core.base.phrases import counted, listed, size_text
from numstab_core.charts.tensors.frontier_chart import Point
from numstab_core.service.requests import OpenRequest, WrittenSizesRequest
from numstab_core.service.viewing import View
from numstab_core.service.working.checkpoints import sizes_to_write
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts, WrittenSizes
from numstab_core.ui.forms.fields import model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.forms.trade_offs.budget import ChosenBudget
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot


@dataclass(frozen=True)
class Proposal:
    """The mix for a budget, as the page shows it."""

    mix: Mix
    sentence: str  # in Markdown
    caption: str
    point: Point
    measured: list[Point]


class Planner(Protocol):
    """Finds and writes the mix for one runtime. The page calls these in order, each where its widgets belong."""

    def choose_settings(self) -> None:
        """Draw the choice of formats, and any other settings."""

    def search(self) -> MixSearch | None:
        """The best mixes. If work must be done first, it starts or offers that, and returns None."""

    def choose_budget(self, search: MixSearch) -> ChosenBudget:
        """Draw the budget's controls."""

    def propose(self, search: MixSearch, budget: ChosenBudget) -> Proposal:
        """Find the mix, and draw the buttons that measure, write or download it."""

    def show_mix(self, search: MixSearch, proposal: Proposal) -> None:
        """Draw the table of formats, and the command that writes the same."""


def written_sizes_of(view: View, as_one_file: bool) -> WrittenSizes:
    """What a file written from the open checkpoint holds beside its tensors. Raises NumstabError if none can be."""
    request = view.answer.request
    assert isinstance(request, OpenRequest)
    return _cached_sizes(WrittenSizesRequest(request.subject, view.answer.files.stamps, view.variant, as_one_file))


@st.cache_data(max_entries=16, show_spinner=False, hash_funcs={WrittenSizesRequest: repr})
def _cached_sizes(query: WrittenSizesRequest) -> WrittenSizes:
    return this_tab().service.call(sizes_to_write, query)


def inputs_form(view: View) -> OpenRequest | None:
    """Draw the form for the inputs that the model runs on. Other inputs are another request, with its own answer."""
    request = view.answer.request
    assert isinstance(request, OpenRequest)
    form = Form(OpenRequest, Slot.SOURCE)
    to_fill = form.request_to_fill()
    if to_fill:
        model_fields.fill_inputs("weigh", to_fill.inputs)
    with st.expander("Inputs", icon=":material/notes:"):
        inputs = model_fields.input_fields("weigh", request.subject, prompt_per_line=True)
        return form.send_button("Run on these inputs", OpenRequest(request.subject, inputs))


def error_text(costs: FormatCosts, error: float) -> str:
    """A mix's error in words, such as "an estimated KL of 0.002"."""
    if not error:
        return "no error"
    if costs.basis == "kl":
        return f"an estimated KL of {error:.2g}"
    where = "a weight" if costs.basis == "weights" else "an estimated output"
    return f"{where} SQNR of {costs.shown(error):.1f} dB"


def estimate_sentence(costs: FormatCosts, mix: Mix, budget: ChosenBudget, limit: float | None) -> str:
    """Give a mix's size and estimated error in Markdown. An estimate has no verdict, but may be past the limit."""
    opening = "This mix" if mix.met else f"No mix meets {budget}. The nearest"
    size = f"{size_text(mix.bytes)}, from {size_text(costs.stored_bytes)}"
    sentence = f"**{opening} takes {size}, with {error_text(costs, mix.error)}.**"
    if limit:
        unit = "" if costs.basis == "kl" else " dB"
        side = "past" if mix.error > limit else "within"
        sentence += f" That is {side} a verdict's limit of {costs.shown(limit):g}{unit}."
    return sentence


def format_counts(formats: Iterable[str], noun: str) -> str:
    """Count the uses of each format in Markdown, such as "12 tensors in fp16 and 1 tensor unchanged"."""
    phrases = []
    for format, count in Counter(formats).most_common():
        how = "unchanged" if format == KEEP else f"in {format}"
        phrases.append(f"{counted(count, noun)} {how}")
    return plain(listed(phrases))

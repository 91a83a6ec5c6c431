"""The questions that Home offers while nothing is open. Each leads to a page with its form and an example."""

from typing import NamedTuple

import streamlit as st

from numstab_core.ui.state import address, choices
from numstab_core.ui.state.choices import Topic
from numstab_core.ui.state.server import this_tab


class WayIn(NamedTuple):
    """One of Home's questions, and the page that answers it."""

    question: str
    bring: str  # what the user needs to have
    page: str
    icon: str
    topic: Topic | None = None  # for a page that answers several questions


WAYS_IN = (
    WayIn("Will my model survive fp16?", "Bring a Hugging Face id or folder.", "Model_run", "play_circle", "fp16"),
    WayIn("Why is my picture black?", "Bring a diffusers pipeline or VAE.", "Model_run", "image", "pictures"),
    WayIn("Why is my ONNX model NaN?", "Bring the .onnx file.", "Model_run", "account_tree", "onnx"),
    WayIn("How small can it get?", "Bring a checkpoint or a Hugging Face id.", "Trade_offs", "balance"),
    WayIn("Which GGUF can I trust?", "Bring the original, and the GGUF files.", "Compare", "leaderboard", "gguf"),
    WayIn("Why does my port differ?", "Bring both models, or a dump from each.", "Compare", "difference", "port"),
    WayIn("Why did training go NaN?", "Bring a recording or a trainer_state.json.", "Training", "monitoring"),
    WayIn("Why has my loss stalled?", "Bring a recording of the run.", "Training", "trending_flat", "stalled"),
    WayIn("Is my gradient right?", "Bring a formula, or your kernel's dump.", "Gradient_check", "function"),
)


def ways_in() -> None:
    choices.forget_topic()
    carried = address.of(this_tab())
    st.subheader("Or start from a question", anchor=False)
    with st.grid(3, min_column_width=240):
        for way in WAYS_IN:
            with st.container(border=True, gap="xxsmall", height="stretch"):
                st.page_link(
                    f"pages/{way.page}.py",
                    label=f"**{way.question}**",
                    icon=f":material/{way.icon}:",
                    query_params=carried | ({choices.TOPIC_KEY: way.topic} if way.topic else {}),
                    width="stretch",
                )
                st.caption(way.bring)
    st.caption("Each of these pages has an example that runs in one click, with no network.")

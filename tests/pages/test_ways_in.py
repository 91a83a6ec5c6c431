"""Home's questions: each leads to its form, and to an example that answers it."""

from urllib.parse import parse_qsl

import numpy as np
import onnx
import pytest

from numstab_core.ui.state.tab import Slot
from tests.analyses.onnx.building import evaluated, normal
from tests.pages.driving import EXAMPLE, fill, go_to, press, reloaded, settled, tab_of, text_of, visit

ONNX = "Why is my ONNX model NaN?"
# A field of the form that takes what the user brings, and words of the example's answer.
QUESTIONS = {
    "Will my model survive fp16?": ("run:place", "Unsafe in fp16. Use bf16"),
    "Why is my picture black?": ("run:place", "conv2d in decoder.conv_in reaches"),
    ONNX: ("run:files:files:0", "uses the constant finfo_min, where fp16 turns -3.403e+38 into -inf"),
    "How small can it get?": ("typed", "from 1.15 MB"),
    "Which GGUF can I trust?": ("diff:place", "The smallest safe candidate is tiny-Q8_0.gguf"),
    "Why does my port differ?": ("diff:place", "div with 8 (transformer.py"),
    "Why did training go NaN?": ("open:files:0", "The run breaks at step"),
    "Why has my loss stalled?": ("open:files:0", "unsafe in bf16: lost updates"),
    "Is my gradient right?": ("expression", "The typed gradient of x is wrong."),
}


def links(app):
    return {link.proto.label.strip("*"): link.proto for link in app.main.get("page_link")}


def followed(question):
    link = links(visit())[question]
    return visit(link.page, **dict(parse_qsl(link.query_string)))


def example_of(app):
    app.button(key="example").click()
    return settled(app)


def test_home_offers_the_questions_only_while_nothing_is_open():
    app = visit()
    assert list(links(app)) == list(QUESTIONS)
    assert sum(caption.value.startswith("Bring ") for caption in app.caption) == len(QUESTIONS)
    assert not links(visit(source="example:history")).keys() & QUESTIONS.keys()


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_question_leads_to_its_form_and_one_click_answers_it(question):
    app, (field, answer) = followed(question), QUESTIONS[question]
    assert field in [widget.key for widget in (*app.text_input, *app.file_uploader)]
    shown = text_of(example_of(app))
    assert answer in shown
    assert ([error.value for error in app.error], "Out of date" in shown) == ([], False)


def test_the_form_that_a_question_has_set_up_can_be_changed():
    app = fill(followed(ONNX), run__kind="Example")
    assert settled(app).selectbox(key="run:example").value == EXAMPLE


def test_the_onnx_example_ends_in_a_file_that_is_finite_in_fp16():
    app = reloaded(example_of(followed(ONNX)), "Model_run")
    assert not [button for button in go_to(app, "Trade_offs").button if "checkpoint" in button.label]
    app = press(press(go_to(app, "Fix"), "Find a fix"), "Write the fp16 model")
    (file,) = tab_of(app).service.access.paths(tab_of(app).answer(Slot.PLAN).written_fix.file)
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load(file).graph.initializer}
    (output,) = evaluated(file, {"embeddings": normal(1, 4, 32), "attention_mask": np.array([[1, 1, 1, 0]])})
    assert np.isfinite(output).all()


@pytest.mark.parametrize(("question", "page"), [("Which GGUF can I trust?", "Compare"), (ONNX, "Model_run")])
def test_after_a_reload_the_form_holds_the_example(question, page):
    app = reloaded(example_of(followed(question)), page)
    assert "about" in app.query_params
    assert "Out of date" not in text_of(app)

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save
from streamlit.testing.v1 import AppTest

APP = Path(__file__).parents[2] / "app.py"
EXAMPLE = "example:transformer"


def tab_of(app):
    return app.session_state["tab"]


def settled(app):
    """Runs the page, and again when its jobs have ended."""
    app.run()
    while not app.exception and (jobs := list(tab_of(app).jobs.values())):
        assert jobs[0].ended.wait(600)
        app.run()
    assert not app.exception, app.exception[0].value
    return app


def opened(page=None, **address):
    """A new tab, whose page has not been run yet."""
    app = AppTest.from_file(APP, default_timeout=120)
    if page:
        app.switch_page(f"pages/{page}.py")
    app.query_params.update({key: str(value) for key, value in address.items()})
    return app


def visit(page=None, **address):
    return settled(opened(page, **address))


def address_of(app):
    return {key: value[0] if isinstance(value, list) else value for key, value in app.query_params.items()}


def reloaded(app, page=None):
    return visit(page, **address_of(app))


def go_to(app, page):
    return settled(app.switch_page(f"pages/{page}.py" if page else "app.py"))


def text_of(app):
    kinds = (app.header, app.markdown, app.caption, app.text, app.info, app.warning)
    return "\n".join(element.value for kind in kinds for element in kind)


def click(app, label):
    next(button for button in app.button if button.label == label).click()
    return app


def press(app, label):
    return settled(click(app, label))


def fill(app, **fields):
    """Sets widgets by their keys, in which `__` stands for a colon. Each may bring the next into view."""
    for key, value in fields.items():
        app.get_by_key(key.replace("__", ":")).set_value(value)
        settled(app)
    return app


def upload(app, field, files):
    uploader = next(uploader for uploader in app.file_uploader if uploader.key.startswith(f"{field}:f"))
    for name, content in files.items() if isinstance(files, dict) else files:
        uploader.upload(name, content)
    return settled(app)


def weights(value):
    return save({"fc.weight": np.full((500, 500), value, np.float32)})


def tiny_gpt2(folder, seed=0):
    """Saves one that reads lower-case letters, and gives its files."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=28, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate("#abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(letters, []).save_pretrained(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def figure(app, index=0):
    return json.loads(app.get("plotly_chart")[index].proto.spec)


def table_with(app, column):
    """The page's first table that has this column."""
    return next(frame.value for frame in app.dataframe if column in frame.value)

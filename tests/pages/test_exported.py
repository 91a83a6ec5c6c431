"""A .pt2 file on the pages: uploaded or typed, run, fixed and compared."""

import torch

from tests.models.sources.exported.exporting import Overflowing, exported
from tests.pages.driving import fill, go_to, press, text_of, upload, visit


def test_an_upload_is_run_and_fixed_by_its_own_modules(tmp_path):
    file = exported(Overflowing(), tmp_path)
    app = fill(visit("Model_run"), run__kind="Upload")
    assert any("torch.export.save" in block.value for block in app.code)
    app = press(upload(app, "run:files", {file.name: file.read_bytes()}), "Run")
    assert app.header[0].value.startswith("model.pt2: ")
    assert "exporting.py" in text_of(app)
    app = press(go_to(app, "Fix"), "Find a fix")
    assert any("'norm" in block.value for block in app.code)


def test_home_offers_to_run_it(tmp_path):
    app = visit(source=exported(Overflowing(), tmp_path))
    assert "exporting.py" in text_of(press(app, "Try each recipe, and trace its ops"))


def test_two_typed_paths_are_compared(tmp_path):
    changed = Overflowing()
    torch.nn.init.zeros_(changed.head.bias)
    reference, candidate = exported(Overflowing(), tmp_path), exported(changed, tmp_path, name="changed")
    app = fill(visit("Compare"), compared="Two models")
    app = press(fill(app, diff__kind="Id or folder", diff__place=str(reference), candidate=str(candidate)), "Run both")
    assert "The weights differ, in bias" in text_of(app)

import numpy as np
import pytest

from numstab_core.files.readers.in_memory import entry_for
from numstab_core.numerics.formats import FORMATS
from numstab_core.tensors.scanning import error_map as module
from numstab_core.tensors.scanning.error_map import GRID, MARKS, MatrixWindow, cast_pairs, error_map


def pooled(values, window=None, relative=False, format=FORMATS["fp16"]):
    return error_map(cast_pairs(entry_for("x", values), format), values.shape, format, window, relative)


@pytest.mark.parametrize("read_elements", [100, 1000, 1 << 20])
@pytest.mark.parametrize("window", [None, MatrixWindow(5, 90, 17, 201)])
@pytest.mark.parametrize("relative", [False, True])
def test_each_cell_holds_its_worst_element(read_elements, window, relative, monkeypatch):
    monkeypatch.setattr(module, "_READ_ELEMENTS", read_elements)
    values = np.random.default_rng(0).normal(size=(101, 233))
    errors = np.abs(values - values.astype(np.float16)) / (np.abs(values) if relative else 1)
    found = pooled(values, window, relative)
    for cell in np.ndindex(*found.error.shape):
        w = found.cell_window(*cell)
        assert found.error[cell] == errors[w.top : w.bottom, w.left : w.right].max() == errors.flat[found.element[cell]]
        assert found.before[cell] == values.flat[found.element[cell]]
    assert (w.bottom, w.right) == ((90, 201) if window else (101, 233))


@pytest.mark.parametrize(("value", "mark"), [(np.nan, "nan"), (1e5, "overflow"), (1e-9, "underflow"), (np.inf, "inf")])
def test_one_bad_element_among_millions_stays_visible_and_zooming_finds_it(value, mark):
    values = np.ones((3, 1000, 2000), np.float32)
    values[2, 345, 1789] = value
    found = pooled(values)
    while True:
        (cell,) = np.argwhere(found.mark)
        assert MARKS[found.mark[*cell]] == mark
        if found.cell == (1, 1):
            break
        found = pooled(values, found.cell_window(*cell).grown_to(GRID, (3000, 2000)))
    assert found.index_text(found.element[*cell]) == "[2, 345, 1789]"


def test_an_overflow_that_becomes_nan_is_marked_as_an_overflow():
    found = pooled(np.array([500, np.nan]), format=FORMATS["fp8_e4m3"])
    assert ([MARKS[mark] for mark in found.mark.flat], np.isnan(found.after).all()) == (["overflow", "nan"], True)


def test_a_scalar_and_a_window_past_the_edge_work():
    assert pooled(np.array(0.1)).after.tolist() == [[float(np.float16(0.1))]]
    assert pooled(np.ones((4, 4)), MatrixWindow(2, 99, 7, 9)).window == MatrixWindow(2, 4, 3, 4)

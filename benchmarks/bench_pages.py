"""How long each page's script takes to redraw with 5,000 tensors open, against 50."""

import tempfile
from pathlib import Path

import numpy as np
from streamlit.testing.v1 import AppTest
from timing import best_of, print_table

PAGES = {"Home": "app.py"} | {name: f"pages/{name}.py" for name in ("Timeline", "Op_types", "Heatmaps")}


def redraw_times(path: Path, tensors: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    names = (f"layers.{i // 50}.experts.{i % 50}.weight" for i in range(tensors))
    np.savez(path, **{name: random.normal(0, 10 ** random.uniform(-4, 1), (32, 32)).astype("f4") for name in names})
    app = AppTest.from_file(Path(__file__).parents[1] / "app.py", default_timeout=120)
    app.query_params["source"] = str(path)
    while "job" in app.run().session_state:
        app.session_state["job"].thread.join()
    times = {}
    for name, script in PAGES.items():
        times |= best_of(4, **{name: app.switch_page(script).run})
        assert app.get("plotly_chart")
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        few, many = (redraw_times(Path(folder, f"{count}.npz"), count) for count in (50, 5000))
    rows = [(page, f"{few[page]:.2f} s", f"{many[page]:.2f} s", f"{many[page] / few[page]:.1f}x") for page in PAGES]
    print_table("Page redraw, four formats", ("page", "50 tensors", "5,000 tensors", "ratio"), rows)

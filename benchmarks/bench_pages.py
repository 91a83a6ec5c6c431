"""How long each page's script takes to redraw with 100,000 tensors open, against a tenth of that."""

import tempfile
from pathlib import Path

from support.checkpoints import experts
from support.dashboard import linked_to, settle
from support.timing import best_of, print_table

PAGES = {"Home": "app.py"} | {name: f"pages/{name}.py" for name in ("Timeline", "Op_types", "Heatmaps", "Trade_offs")}


def redraw_times(path: Path) -> dict[str, float]:
    app = linked_to(path)
    times = best_of(1, opening=lambda: settle(app))
    for name, script in PAGES.items():
        settle(app.switch_page(script))
        times |= best_of(2, **{name: app.run})
        assert app.get("plotly_chart")
    return times


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        few, many = (redraw_times(experts(Path(folder, str(count)), count)) for count in (10_000, 100_000))
    rows = [(page, f"{few[page]:.2f} s", f"{many[page]:.2f} s", f"{many[page] / few[page]:.1f}x") for page in few]
    print_table("Page redraw, five formats", ("page", "10,000 tensors", "100,000 tensors", "ratio"), rows)

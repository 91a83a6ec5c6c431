"""The dashboard's scripts, run without a browser."""

import os
from pathlib import Path

from streamlit.testing.v1 import AppTest


def settle(app: AppTest) -> AppTest:
    while jobs := list(app.run().session_state["tab"].jobs.values()):
        jobs[0].ended.wait()
    return app


def linked_to(path: Path) -> AppTest:
    """Its results are kept beside the path, not among the user's own."""
    os.environ["NUMSTAB_RESULTS"] = str(path.parent / "results")
    app = AppTest.from_file(Path(__file__).parents[2] / "app.py", default_timeout=300)
    app.query_params["source"] = str(path)
    return app

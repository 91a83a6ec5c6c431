"""`make test-floors`: installs the oldest releases that pyproject.toml allows, and runs the tests that apply there."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECENT_EXTRAS = ("peft", "quantize")
TOOLS = ("gfloat", "hypothesis", "playwright", "pytest")  # as requirements-dev.txt pins them
OF_THAT_TIME = ("accelerate==1.10.1", "compressed-tensors==0.12.2", "peft==0.17.1", "scipy==1.15.3")

LEFT_OUT = {}


def floors() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (own for name, own in project["optional-dependencies"].items() if name not in ("all", *RECENT_EXTRAS))
    ranges = (requirement for own in (project["dependencies"], *extras) for requirement in own)
    return [requirement.partition(",")[0].replace(">=", "==") for requirement in ranges]


def install() -> int:
    tools = [pin for pin in (ROOT / "requirements-dev.txt").read_text().splitlines() if pin.split("==")[0] in TOOLS]
    return subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *floors(), *tools, *OF_THAT_TIME])


def test(*arguments: str) -> int:
    places = (place for own in LEFT_OUT.values() for place in own)
    options = [f"--deselect=tests/{place}" if "::" in place else f"--ignore=tests/{place}" for place in places]
    return subprocess.call([sys.executable, "-m", "pytest", *options, *arguments], cwd=ROOT)


if __name__ == "__main__":
    sys.exit({"install": install, "test": test}[sys.argv[1]](*sys.argv[2:]))

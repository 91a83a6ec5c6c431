"""What the command that starts the dashboard and the dashboard itself agree on."""

import ipaddress
from pathlib import Path

ROOT_VARIABLE = "NUMSTAB_ROOT"
SOURCE_VARIABLE = "NUMSTAB_SOURCE"
RESULTS_VARIABLE = "NUMSTAB_RESULTS"  # the folder of recent results, in place of the usual one


def app_script() -> Path:
    """The path of the dashboard's app.py. A wheel carries it inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return next(path for path in (package / "_app" / "app.py", package.parent / "app.py") if path.exists())


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False

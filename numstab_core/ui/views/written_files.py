"""The download of a file that a follow-up has written."""

from numstab_core.base.phrases import size_text
from numstab_core.service.requests import Upload
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import widgets

MOST_BYTES = 2 * 10**9  # a download passes through the server's memory


def download(upload: Upload) -> None:
    """Draw the button that downloads a file which a follow-up wrote."""
    (file,) = this_tab().service.access.paths(upload)
    label = f"Download {file.name}, {size_text(file.stat().st_size)}"
    widgets.download(plain(label), file.read_bytes, file.name, "application/octet-stream")

"""Starts Streamlit so that it makes no request of its own. `numstab dashboard` runs this module."""

from streamlit import net_util


def forbid_address_lookups() -> None:
    """Keep Streamlit from asking other hosts for this machine's addresses.

    It would do so whenever a page of another origin opens a socket, to see whether that origin is this machine, and no
    setting turns that off. Without the addresses, such a page is simply refused.
    """
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]


if __name__ == "__main__":
    from streamlit.web import cli

    forbid_address_lookups()
    cli.main(prog_name="streamlit")

"""The one exception that numstab raises on purpose."""


class NumstabError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user as it is."""

"""What `?source=` says, to and from a request."""

from numstab_core.examples.catalogue import ONLY_RUN
from numstab_core.service.access import Access
from numstab_core.service.requests import Given, Open, Request, Trace

TOKEN_PREFIX, COMMAND_LINE, RUN_PREFIX = "open:", "command-line:", "run:"


def request_at(address: str, access: Access) -> Open | Trace:
    place = address.removeprefix(RUN_PREFIX)
    subject = Given(access.granted if place == COMMAND_LINE else place)
    return Trace(subject) if place != address or place in ONLY_RUN else Open(subject)


def address_of(request: Request, token: str, access: Access) -> str:
    """One that asks the same again, on any server, if there is one. Otherwise it names this answer alone."""
    if isinstance(request, Open | Trace) and (place := request.subject.place):
        place = COMMAND_LINE if place == access.granted else place
        for address in (place, RUN_PREFIX + place):
            if request_at(address, access) == request:
                return address
    return TOKEN_PREFIX + token

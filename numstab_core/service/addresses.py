"""What `?source=` says, to and from a request."""

from numstab_core.examples.catalogue import ONLY_RUN
from numstab_core.service.access import Access
from numstab_core.service.requests import OpenRequest, Request, SourceSpec, TraceRequest

TOKEN_PREFIX, COMMAND_LINE, RUN_PREFIX = "open:", "command-line:", "run:"


def request_at(address: str, access: Access) -> OpenRequest | TraceRequest:
    place = address.removeprefix(RUN_PREFIX)
    subject = SourceSpec(access.granted if place == COMMAND_LINE else place)
    return TraceRequest(subject) if place != address or place in ONLY_RUN else OpenRequest(subject)


def address_of(request: Request, token: str, access: Access) -> str:
    """One that asks the same again, on any server, if there is one. Otherwise it names this answer alone."""
    if isinstance(request, OpenRequest | TraceRequest) and (place := request.subject.location):
        place = COMMAND_LINE if place == access.granted else place
        for address in (place, RUN_PREFIX + place):
            if request_at(address, access) == request:
                return address
    return TOKEN_PREFIX + token

"""Converts between a request and the value of `?source=` in a page's address."""

from numstab_core.examples.catalogue import WITHOUT_CHECKPOINT
from numstab_core.service.access import Access
from numstab_core.service.requests import OpenRequest, Request, SourceSpec, TraceRequest

TOKEN_PREFIX = "open:"  # before the token of a kept answer
RUN_PREFIX = "run:"  # before a model that is to be traced, and not scanned
COMMAND_LINE = "command-line:"  # stands for the source that the server was started with


def request_at(address: str, access: Access) -> OpenRequest | TraceRequest:
    """The request that an address without a token asks for."""
    location = address.removeprefix(RUN_PREFIX)
    subject = SourceSpec(access.granted if location == COMMAND_LINE else location)
    if address.startswith(RUN_PREFIX) or location in WITHOUT_CHECKPOINT:
        return TraceRequest(subject)
    return OpenRequest(subject)


def address_of(request: Request, token: str, access: Access) -> str:
    """The address of an answer: one that asks the same again on any server if there is one, and else its token."""
    if isinstance(request, OpenRequest | TraceRequest) and request.subject.location:
        location = request.subject.location
        if location == access.granted:
            location = COMMAND_LINE
        for address in (location, RUN_PREFIX + location):
            if request_at(address, access) == request:
                return address
    return TOKEN_PREFIX + token

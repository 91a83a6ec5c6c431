"""The server asks no other host anything, whoever knocks."""

import http.client
from urllib.parse import urlparse

from tests.browser.driving import serving

# Loaded into the server. It writes down, and refuses, each attempt to reach or look up a host that is not this one.
WATCHER = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost", "/"):
            print(host, file=open({log!r}, "a"), flush=True)
            raise OSError("refused by the test")

sys.addaudithook(watch)
"""


def status_of_socket(address, origin):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Origin": origin}
    connection = http.client.HTTPConnection(urlparse(address).netloc)
    connection.request("GET", "/_stcore/stream", headers=headers | {"Sec-WebSocket-Key": "A" * 22 + "=="})
    status = connection.getresponse().status
    connection.close()
    return status


def test_a_socket_from_a_foreign_origin_is_refused_without_a_lookup(tmp_path):
    (log := tmp_path / "hosts.txt").touch()
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(log=str(log)))
    with serving(PYTHONPATH=str(tmp_path)) as address:
        assert [status_of_socket(address, origin) for origin in ("http://foreign.invalid", address)] == [403, 101]
    assert log.read_text() == ""

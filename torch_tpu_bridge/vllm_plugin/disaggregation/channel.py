"""The one exchange between two schedulers: a claim for a grant, over HTTP. The pages go another way."""

import socket
import threading
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import msgspec

from ...errors import InputError
from .messages import CLAIM_PATH, Claim, Grant

_MOST_BYTES = 2**24  # of a message. A million pages fit.


class ClaimServer(ThreadingTCPServer):
    """Answers claims, each in a thread of its own, until it is closed."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, answer: Callable[[Claim], Grant]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.answer = answer
        try:
            super().__init__((host, port), _ClaimHandler)
        except (OSError, OverflowError) as error:
            raise InputError(f"The KV connector cannot listen on kv_ip {host} and kv_port {port}: {error}.") from error
        threading.Thread(target=self.serve_forever, name="kv-claims", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _ClaimHandler(BaseHTTPRequestHandler):
    """One connection to a `ClaimServer`."""

    server: ClaimServer
    timeout = 60

    def do_POST(self) -> None:
        try:
            length = msgspec.convert(self.headers["Content-Length"], int, strict=False)
            claim = msgspec.json.decode(self.rfile.read(length if 0 < length <= _MOST_BYTES else 0), type=Claim)
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(self.server.answer(claim)))

    def log_message(self, format: str, *args: Any) -> None:
        """The consumer logs what goes wrong."""


def send_claim(producer: tuple[str, int], claim: Claim, timeout: float) -> Grant:
    """The producer's answer. Any failure is a refusal, which repeats nothing that another kind of server has said."""
    try:
        with closing(HTTPConnection(*producer, timeout=timeout)) as connection:
            connection.request("POST", CLAIM_PATH, msgspec.json.encode(claim))
            grant = msgspec.json.decode(connection.getresponse().read(_MOST_BYTES), type=Grant)
    except TimeoutError:
        return Grant(refusal=f"the producer has not answered in {timeout:g} seconds")
    except OSError as error:
        return Grant(refusal=f"the producer cannot be reached ({error.strerror or 'it hung up'})")
    except (HTTPException, ValueError):
        grant = Grant()
    is_valid = grant.refusal or 0 < len(grant.addresses) <= len(claim.positions)
    return grant if is_valid else Grant(refusal="what answers at the ticket's address is no producer")

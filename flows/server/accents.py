"""Lets a server's password have letters such as ü. Prefect's own answers every request with 500 then."""

import base64
import contextlib
import hmac
from typing import Any

from tokenblend.flows.server.busy import App, Message, Receive, Send

_compare_bytes = hmac.compare_digest


def accepting_accents(app: App) -> App:
    """For the server's own process, since it changes `hmac`: Prefect gives that text, of which it takes only ASCII."""
    hmac.compare_digest = _compare

    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        headers = scope.get("headers", ())
        scope["headers"] = [(name, _as_utf8(value) if name == b"authorization" else value) for name, value in headers]
        await app(scope, receive, send)

    return serve


def _compare(*pair: Any) -> bool:
    return _compare_bytes(*(side.encode(errors="surrogatepass") if isinstance(side, str) else side for side in pair))


def _as_utf8(header: bytes) -> bytes:
    """Prefect's UI sends the password in Latin-1, and its server reads UTF-8."""
    scheme, _, encoded = header.partition(b" ")
    with contextlib.suppress(ValueError):
        try:
            base64.b64decode(encoded).decode()
        except UnicodeDecodeError as error:
            return b"%s %s" % (scheme, base64.b64encode(error.object.decode("latin-1").encode()))
    return header

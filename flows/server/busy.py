"""Repeats a request that met a busy database.

SQLite refuses at once a transaction that has read and then wants to write, if another wrote in between. Prefect rolls
it back and answers 503. Its own client tries again, but its UI shows "Unknown error". The repeat here takes the
write lock first, for which SQLite does wait.
"""

import contextvars
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
_is_repeat = contextvars.ContextVar("is_repeat", default=False)


class PatientSqlite(AioSqliteConfiguration):
    def begin_transaction(self, session: Any, with_for_update: bool = False) -> AbstractAsyncContextManager[Any]:  # type: ignore[override]
        return super().begin_transaction(session, with_for_update or _is_repeat.get())


def waiting_while_busy(app: App) -> App:
    async def serve(scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        received: list[Message] = []
        if await _was_busy(app, dict(scope), _replaying(received, receive), send):
            before = _is_repeat.set(True)
            try:
                await app(scope, _replaying(received, receive), send)
            finally:
                _is_repeat.reset(before)

    return serve


def _replaying(received: list[Message], receive: Receive) -> Receive:
    """Give the messages that the first try has read, and then keep those that follow."""
    unread = list(received)

    async def next_message() -> Message:
        if unread:
            return unread.pop(0)
        received.append(await receive())
        return received[-1]

    return next_message


async def _was_busy(app: App, scope: Message, receive: Receive, send: Send) -> bool:
    """Pass the answer on, unless it is a 503."""
    is_busy = False

    async def unless_busy(message: Message) -> None:
        nonlocal is_busy
        is_busy = is_busy or message.get("status") == 503
        if not is_busy:
            await send(message)

    try:
        await app(scope, receive, unless_busy)
    except Exception:  # the app raises the error again once it has answered
        if not is_busy:
            raise
    return is_busy

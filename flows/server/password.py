"""The password of a server that tokenblend starts. Whoever has it can run code as the server's user."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from tokenblend.errors import BlendFileError
from tokenblend.flows.server.discovery import Server, password_file, prefect_setting


def choose_password(for_ui: bool) -> str:
    """Take the user's, or make a new one: a browser goes on sending an old one to whoever takes the port next."""
    chosen = prefect_setting("PREFECT_SERVER_API_AUTH_STRING", "server", "api", "auth_string")
    if for_ui and chosen and max(chosen) > "\xff":
        raise BlendFileError(
            "PREFECT_SERVER_API_AUTH_STRING has a character outside Latin-1, which the sign-in page of Prefect's UI "
            "cannot send. Choose another password."
        )
    return chosen or f"tokenblend:{secrets.token_hex(16)}"


@contextlib.contextmanager
def keeping_password(server: Server) -> Iterator[Path]:
    """Keep the password in a file that only this user reads."""
    file = password_file(server.api_url)
    file.unlink(missing_ok=True)
    with open(file, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(f"{server.password}\n")
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)

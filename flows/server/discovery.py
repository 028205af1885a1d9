"""Finding a Prefect server without importing Prefect, which takes seconds."""

import contextlib
import functools
import json
import os
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tokenblend.errors import TokenblendError
from tokenblend.fs.folder import Folder
from tokenblend.fs.owners import owner_runs_here, unique_name

_ANNOUNCEMENT = "server.json"


@dataclass(frozen=True)
class Server:
    api_url: str
    password: str | None = field(default=None, repr=False)
    """Only of a server that tokenblend has started. Any other gets what Prefect's own settings say."""


def prefect_home() -> Path:
    try:
        return Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser().absolute()
    except RuntimeError:
        raise TokenblendError("This user has no home folder, and Prefect needs one. Set HOME to a folder.") from None


def own_home() -> Path:
    """tokenblend's servers keep their own database, so that they never migrate the user's."""
    return prefect_home() / "tokenblend"


def database_file() -> Path:
    return own_home() / "prefect.db"


def server_log() -> Path:
    return own_home() / "server.log"


def password_file(api_url: str) -> Path:
    return own_home() / f"password-{urlsplit(api_url).port}"


def require_own_home() -> None:
    """Make the folder of a server that is about to start, so that a run does not fail on it after its work.

    It is private: the database holds every run's log, and the commands that `serve` will run.
    """
    home = own_home()
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        home.chmod(home.stat().st_mode & 0o700)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise TokenblendError(
            f"Prefect's history is kept in {home}, which cannot be written ({error.strerror}). Set PREFECT_HOME to a "
            "folder of your own on a local disk, or PREFECT_API_URL to a server."
        ) from None


def _toml(path: Path, *keys: str) -> Any:
    try:
        value: Any = tomllib.loads(path.read_text("utf-8"))
    except (OSError, ValueError):
        return None
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def prefect_setting(variable: str, *keys: str) -> str | None:
    """Read a setting from the places that Prefect itself reads, in its order. `keys` lead to it in prefect.toml."""
    if value := os.environ.get(variable):
        return value
    if "prefect.settings" in sys.modules:
        loaded = functools.reduce(getattr, keys, sys.modules["prefect.settings"].get_current_settings())
        if loaded:
            return loaded if isinstance(loaded, str) else loaded.get_secret_value()
    if os.path.isfile(".env"):
        from dotenv import dotenv_values

        with contextlib.suppress(OSError, UnicodeError):
            if value := dotenv_values(".env").get(variable):
                return value
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml")
    profile = os.environ.get("PREFECT_PROFILE") or _toml(profiles, "active") or ""
    return (
        _toml(Path("prefect.toml"), *keys)
        or _toml(Path("pyproject.toml"), "tool", "prefect", *keys)
        or _toml(profiles, "profiles", profile, variable)
    )


def find_server() -> Server | None:
    """Find the server that Prefect's settings name, or else that of `serve`. Only the latter gets its password."""
    api_url, served = prefect_setting("PREFECT_API_URL", "api", "url"), local_server()
    if not api_url:
        return served
    if served and api_url.rstrip("/").replace("//localhost:", "//127.0.0.1:") == served.api_url:
        return served
    return Server(api_url)


@contextlib.contextmanager
def announcing(api_url: str) -> Iterator[None]:
    """Let `run` on this machine find the server."""
    home = Folder(str(own_home()))
    home.write(_ANNOUNCEMENT, json.dumps({"api_url": api_url, "owner": unique_name()}).encode())
    try:
        yield
    finally:
        home.delete(_ANNOUNCEMENT)


def local_server() -> Server | None:
    """The server of this user's `tokenblend serve` on this machine, if it answers."""
    try:
        announced = json.loads((own_home() / _ANNOUNCEMENT).read_bytes())
        api_url = announced["api_url"]
        password = password_file(api_url).read_text("utf-8").removesuffix("\n")
    except (OSError, ValueError):
        return None
    # After a kill, or on another machine with the same home, the port may be someone else's.
    return Server(api_url, password) if owner_runs_here(announced["owner"]) and is_healthy(api_url, 2) else None


def is_healthy(api_url: str, timeout_seconds: float) -> bool:
    import urllib.request

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # clusters set proxies that cannot reach us
    try:
        with direct.open(f"{api_url}/health", timeout=timeout_seconds) as response:
            return response.status == 200
    except OSError:
        return False

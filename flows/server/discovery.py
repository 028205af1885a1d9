"""Finding a Prefect server without importing Prefect, which takes seconds."""

import contextlib
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenblend.errors import TokenblendError
from tokenblend.fs.folder import Folder
from tokenblend.fs.owners import owner_is_dead, unique_name

_ANNOUNCEMENT = "server.json"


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


def require_own_home() -> None:
    """Make the folder of a server that is about to start, so that a run does not fail on it after its work."""
    home = own_home()
    try:
        home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise TokenblendError(
            f"Prefect's history is kept in {home}, which cannot be written ({error.strerror}). Set PREFECT_HOME to a "
            "writable folder on a local disk, or PREFECT_API_URL to a server."
        ) from None


def _toml(path: Path, *keys: str) -> Any:
    try:
        value: Any = tomllib.loads(path.read_text("utf-8"))
    except (OSError, ValueError):
        return None
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def configured_server() -> str | None:
    """The API URL from the places that Prefect itself reads, in its order."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    if "prefect.settings" in sys.modules and (url := sys.modules["prefect.settings"].get_current_settings().api.url):
        return url
    with contextlib.suppress(OSError, UnicodeError):
        if match := re.search(
            r"(?m)^(?:export )?PREFECT_API_URL\s*=\s*['\"]?([^'\"\s]+)", Path(".env").read_text("utf-8")
        ):
            return match[1]
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or prefect_home() / "profiles.toml")
    profile = os.environ.get("PREFECT_PROFILE") or _toml(profiles, "active") or ""
    return (
        _toml(Path("prefect.toml"), "api", "url")
        or _toml(Path("pyproject.toml"), "tool", "prefect", "api", "url")
        or _toml(profiles, "profiles", profile, "PREFECT_API_URL")
    )


@contextlib.contextmanager
def announcing(api_url: str) -> Iterator[None]:
    """Let `run` on this machine find the server."""
    home = Folder(str(own_home()))
    home.write(_ANNOUNCEMENT, json.dumps({"api_url": api_url, "owner": unique_name()}).encode())
    try:
        yield
    finally:
        home.delete(_ANNOUNCEMENT)


def local_server() -> str | None:
    """The server of a `tokenblend serve` on this machine, if it answers."""
    try:
        announced = json.loads((own_home() / _ANNOUNCEMENT).read_bytes())
    except (OSError, ValueError):
        return None
    return (
        announced["api_url"] if not owner_is_dead(announced["owner"]) and is_healthy(announced["api_url"], 2) else None
    )


def is_healthy(api_url: str, timeout_seconds: float) -> bool:
    import urllib.request

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # clusters set proxies that cannot reach us
    try:
        with direct.open(f"{api_url}/health", timeout=timeout_seconds) as response:
            return response.status == 200
    except OSError:
        return False

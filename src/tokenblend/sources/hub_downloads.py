"""Reads ranges of the Hub's files.

The Hub limits requests to `/resolve/`, which redirects to a signed URL. That URL is kept, in this process's memory
only, until it is refused. `HfFileSystem` would resolve every range, and take a whole answer for the range.
"""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenblend.errors import TransientError, http_status, is_transient
from tokenblend.fs.filesystems import filesystem
from tokenblend.sources.files import InputFile
from tokenblend.sources.hub_client import naming_faults, session
from tokenblend.sources.remote_file import check_whole_answer

_TIMEOUT_SECONDS = 60
_MOST_KEPT = 50_000
_PINNED_URL = re.compile(r"hub://([^@]+)@(\w+)/(.*)", re.DOTALL)


@dataclass
class _Location:
    """Where the Hub last sent a request for one file."""

    kept: tuple[str, bool] | None = field(default=None, repr=False)
    """The URL, and whether the token may go there."""
    resolving: threading.Lock = field(default_factory=threading.Lock)


_locations: dict[tuple[str, str], _Location] = {}


def is_in_repository(file: InputFile) -> bool:
    """Tell whether this module reads the file. Without a stamp, a kept URL could lead to an earlier content."""
    return file.on_hub or (file.url.startswith("hf://datasets/") and bool(file.stamp))


def fetch_range(file: InputFile, start: int, end: int) -> bytes:
    if len(_locations) > _MOST_KEPT:
        _locations.clear()
    location = _locations.setdefault((file.url, file.stamp), _Location())
    repo = "/".join(file.shown.removeprefix("hf://datasets/").split("/")[:2]).partition("@")[0]
    with naming_faults(repo, f"Cannot read {file.shown}", "Check HF_ENDPOINT and any proxy."):
        return _fetch(file, location, start, end)


def _fetch(file: InputFile, location: _Location, start: int, end: int) -> bytes:
    from huggingface_hub.utils import build_hf_headers

    resolve_url, token = _address(file)

    def get(url: str, with_token: bool, on_answer: Callable[[Any], None] = lambda _: None) -> bytes:
        headers = build_hf_headers(token=token if with_token else False)
        return _get(file, url, headers, range(start, end), on_answer)

    def keep(response: Any) -> None:
        # The client drops the token when a redirect leads to another host or port.
        with_token = "Authorization" in response.request.headers
        if response.is_success:
            location.kept = (str(response.url), with_token)
        elif response.status_code == 403 and response.history and response.url.netloc != response.history[0].url.netloc:
            raise TransientError(
                f"The Hub's download server {response.url.host} refuses the link that the Hub gave for {file.shown} "
                "(403). Check that no proxy blocks it. Try again later."
            )

    while True:
        with location.resolving:
            kept = location.kept
            if not kept:
                return get(resolve_url, True, keep)
        try:
            return get(*kept)
        except Exception as error:
            status = http_status(error)
            if not (status and is_transient(error)) and location.kept == kept:  # a busy server's URL is still good
                location.kept = None
            if is_transient(error) or not status or kept[0] == resolve_url:
                raise
        # A signature that has expired is refused, which needs no clock to agree with the server's.


def _address(file: InputFile) -> tuple[str, str | bool | None]:
    """Give the file's `/resolve/` URL, and the token if it is not the usual one."""
    from huggingface_hub import hf_hub_url

    if pinned := _PINNED_URL.fullmatch(file.url):
        return hf_hub_url(pinned[1], pinned[3], repo_type="dataset", revision=pinned[2]), None
    fs, path = filesystem(file.url, file.options)
    at = fs.resolve_path(path)
    url = hf_hub_url(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision, endpoint=fs.endpoint)
    return url, fs.token


def _get(file: InputFile, url: str, headers: dict[str, str], part: range, on_answer: Callable[[Any], None]) -> bytes:
    from huggingface_hub.utils import hf_raise_for_status

    headers = {**headers, "Range": f"bytes={part.start}-{part.stop - 1}", "Accept-Encoding": "identity"}
    with session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as response:
        on_answer(response)
        if response.status_code == 200:
            check_whole_answer(file)
        content: bytes = response.read()
        hf_raise_for_status(response)
    return content if response.status_code == 206 else content[part.start : part.stop]

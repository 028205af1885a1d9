"""Lists the folders of one commit of a Hub dataset, each once."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from tokenblend.sources.files import InputFile
from tokenblend.sources.hub_client import call_hub, session
from tokenblend.sources.hub_errors import naming_faults

_MOST_FOLDERS_ONE_BY_ONE = 8
_UNKNOWN = "unknown-at-"


def stamp_of(content_hash: str, commit: str) -> str:
    """Stamp a file with its hash. Without access to a gated dataset that is asterisks, and the commit stands in."""
    return content_hash if re.fullmatch("[0-9a-f]+", content_hash) else f"{_UNKNOWN}{commit}"


def is_masked(file: InputFile) -> bool:
    return file.stamp.startswith(_UNKNOWN)


class Tree:
    def __init__(self, repo: str, commit: str) -> None:
        self.repo, self.commit = repo, commit
        self._listed: dict[tuple[str, bool], dict[str, InputFile]] = {}
        self._folders: set[str] = set()

    def files(self, folder: str, recursive: bool) -> dict[str, InputFile]:
        """Give a folder's files by their paths. A folder that is not there has none."""
        if (folder, recursive) not in self._listed:
            self._listed[folder, recursive] = {file.name: file for file in self._list(folder, recursive)}
        return self._listed[folder, recursive]

    def folders(self, parent: str) -> list[str]:
        self.files(parent, recursive=False)
        return sorted(folder for folder in self._folders if posixpath.dirname(folder) == parent)

    def files_below(self, siblings: list[str]) -> dict[str, InputFile]:
        """Give all files below the folders. Where those are many, their parent's other files come too."""
        listed = [posixpath.dirname(siblings[0])] if len(siblings) > _MOST_FOLDERS_ONE_BY_ONE else siblings
        return {path: file for folder in listed for path, file in self.files(folder, recursive=True).items()}

    def files_in(self, folders: Iterable[str]) -> dict[str, InputFile]:
        """Give the files that lie directly in the folders. Many below one parent are listed together."""
        by_top = defaultdict(set)
        for folder in folders:
            by_top[folder.partition("/")[0]].add(folder)
        found: dict[str, InputFile] = {}
        for _, group in sorted(by_top.items()):
            if len(group) > _MOST_FOLDERS_ONE_BY_ONE:
                below = self.files(posixpath.commonpath(list(group)), recursive=True)
                found |= {path: file for path, file in below.items() if posixpath.dirname(path) in group}
            else:
                for folder in sorted(group):
                    found |= self.files(folder, recursive=False)
        return found

    def _list(self, folder: str, recursive: bool) -> Iterable[InputFile]:
        """Follow the pages. With the client's `list_repo_tree`, a page that keeps failing would restart the listing."""
        from huggingface_hub import constants

        tree = f"{constants.ENDPOINT}/api/datasets/{self.repo}/tree/{self.commit}/{quote(folder, safe='')}"
        first = f"{tree.removesuffix('/')}?recursive={str(recursive).lower()}"
        url: str | None = first
        while url:
            items, url = call_hub(functools.partial(self._page, url, may_be_missing=url == first))
            self._folders.update(item["path"] for item in items if item["type"] == "directory")
            for item in (item for item in items if item["type"] == "file"):
                stamp = stamp_of((item.get("lfs") or item).get("oid") or "", self.commit)
                yield InputFile(f"hub://{self.repo}@{self.commit}/{item['path']}", item["path"], item["size"], stamp)

    def _page(self, url: str, may_be_missing: bool) -> tuple[list[dict[str, Any]], str | None]:
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        with naming_faults(self.repo, f"Cannot list {self.repo}", "Check HF_ENDPOINT and any proxy."):
            response = session().get(url, headers=build_hf_headers())
            if may_be_missing and response.headers.get("X-Error-Code") == "EntryNotFound":
                return [], None
            hf_raise_for_status(response)
            return response.json(), response.links.get("next", {}).get("url")

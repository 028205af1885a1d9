"""Pins a Hub dataset to a commit and lists its files, which are then read by range like any others."""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import msgspec

from tokenblend.errors import DataError, TransientError, redact
from tokenblend.fs.leases import made_once
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.hub_client import call_hub, has_stalled, is_unanswered, naming_faults, session
from tokenblend.sources.listing.globs import MAGIC, Glob, expand_braces
from tokenblend.sources.listing.shards import check_shards
from tokenblend.sources.listing.split_names import unnamed_evaluation
from tokenblend.sources.listing.splits import Split, find_splits, keep_splits, listing_of, takes_evaluation
from tokenblend.sources.listing.strays import (
    ABOUT_THE_DATA,
    NEVER_DATA,
    RARELY_DATA,
    is_ruled_out,
    like_the_data,
    of_other_types,
    refuse_to_skip_documents,
    skipped_warnings,
)
from tokenblend.spec.model import Benchmark, Entry
from tokenblend.store.layout import Store

_MOST_FOLDERS_ONE_BY_ONE = 8
_UNKNOWN = "unknown-at-"
_LISTING_VERSION = 2
"""Raise it when the same commit would give other files or warnings."""
_NOT_DATA = re.compile(
    rf"{ABOUT_THE_DATA.pattern}|(^|/)(\.|dataset_(infos?|dict)\.json$|state\.json$|(readme|licen[cs]e)\.\w+$)", re.I
)


def stamp_of(content_hash: str, commit: str) -> str:
    """Stamp a file with its hash. Without access to a gated dataset that is asterisks, and the commit stands in."""
    return content_hash if re.fullmatch("[0-9a-f]+", content_hash) else f"{_UNKNOWN}{commit}"


def is_masked(file: InputFile) -> bool:
    return file.stamp.startswith(_UNKNOWN)


class Tree:
    """Lists the folders of one commit, each once."""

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


def list_dataset(entry: Entry, store: Store, held_out_split: str | None) -> Listing:
    from huggingface_hub import is_offline_mode

    repo = entry.hf_dataset or ""
    choice = [entry.config, entry.split, entry.files, entry.format, held_out_split, takes_evaluation(entry)]
    name = key_of(repo, entry.revision, choice, isinstance(entry, Benchmark))
    memo = store.memo("datasets", name, Listing)
    last = memo.read()
    if last and _is_final_for(last, entry.revision):
        return last
    if last and is_offline_mode():
        return _earlier_listing(repo, last, "HF_HUB_OFFLINE is set")
    try:
        commit = commit_of(repo, entry.revision, retry_unreachable=last is None)
    except TransientError:
        if last is None:
            raise
        return _earlier_listing(repo, last, "The Hub cannot be reached")
    if last and _is_final_for(last, commit):
        return last

    def find() -> Listing | None:
        found = memo.read()
        return found if found and _is_final_for(found, commit) else None

    def make() -> Listing:
        listing = _list_commit(Tree(repo, commit), entry, held_out_split)
        listing.version = _LISTING_VERSION
        memo.write(listing)
        return listing

    # Ranks start together, and the Hub's limit on API calls is for all of them.
    return made_once(store.leases, f"listing-{name}", find, make, f"Waiting for the listing of {repo} in progress.")


def _is_final_for(listing: Listing, commit: str | None) -> bool:
    """Tell whether a listing is final. One with masked hashes is made again, since there may be a token by now."""
    return (listing.commit, listing.version) == (commit, _LISTING_VERSION) and not any(map(is_masked, listing.files))


def _earlier_listing(repo: str, last: Listing, why: str) -> Listing:
    note = f"{why}, so {repo} is used as it was at commit {last.commit}."
    return msgspec.structs.replace(last, warnings=[*last.warnings, note])


def commit_of(repo: str, revision: str | None, retry_unreachable: bool) -> str:
    from huggingface_hub import HfApi

    def request() -> str:
        timeout = LIMITS.hub_timeout_seconds if retry_unreachable else 10
        with naming_faults(repo, f"Cannot list {repo}", "Check HF_ENDPOINT and any proxy."):
            return HfApi().dataset_info(repo, revision=revision, timeout=timeout, expand=["sha"]).sha or ""

    # With a listing to fall back on, only a Hub that answers at all is worth waiting for.
    return call_hub(request, gives_up=lambda error: not retry_unreachable and is_unanswered(error))


def _list_commit(tree: Tree, entry: Entry, held_out_split: str | None) -> Listing:
    if entry.files:
        return _list_files(tree, entry.files, entry.format)
    splits, warnings = keep_splits(hub_splits(tree.repo, tree.commit, entry.config), entry, held_out_split)
    paths = {url: url.partition(f"@{tree.commit}/")[2] for split in splits for url in split.urls}
    there = tree.files_in(map(posixpath.dirname, paths.values()))
    absent = [url for url, path in paths.items() if path not in there]
    if absent:
        raise DataError(
            f"The card of {tree.repo} names {redact(absent[0])}, which is not in its commit. Read that with `path`."
        )
    listing = listing_of(tree.repo, tree.commit, splits, {url: there[path] for url, path in paths.items()})
    listing.warnings += warnings + skipped_warnings(of_other_types(there, paths.values()))
    check_shards(listing, {path: there[path] for path in paths.values()}, lambda path: path not in there)
    return listing


def _list_files(tree: Tree, patterns: list[str], format: str | None) -> Listing:
    files: dict[str, InputFile] = {}
    skipped: list[str] = []
    wanted: set[str] = set()
    for pattern in itertools.chain.from_iterable(map(_alternatives, patterns)):
        kept, others = _matching(tree, pattern, format)
        files |= {file.name: file for file in kept}
        skipped += others
        root = posixpath.dirname(MAGIC.split(pattern)[0]) if MAGIC.search(pattern) else pattern
        below = {file.name[len(root) :].lstrip("/"): file.name for file in kept}
        unnamed = unnamed_evaluation(below, root, pattern[len(root) :])
        wanted.update(name for path, name in below.items() if path not in unnamed)
    warnings = skipped_warnings(name for name in skipped if name not in files)
    evaluation = [file.url for name, file in files.items() if name not in wanted]
    return Listing(list(files.values()), tree.commit, warnings, evaluation=evaluation)


def hub_splits(repo: str, commit: str, config: str | None) -> list[Split]:
    # The client has tried a stalled request six times by then.
    return call_hub(lambda: find_splits(repo, commit, config), gives_up=has_stalled)


def _alternatives(pattern: str) -> list[str]:
    return expand_braces(pattern.removeprefix("./").strip("/"))


def _matching(tree: Tree, pattern: str, format: str | None) -> tuple[list[InputFile], list[str]]:
    """Give the data files that a path, folder or glob stands for, and the names of its other files."""
    fixed = MAGIC.split(pattern)[0]
    parent, is_deep = posixpath.dirname(fixed), "/" in pattern[len(fixed) :] or "**" in pattern
    files, glob = tree.files(parent, recursive=is_deep), Glob(pattern)
    if pattern in files:
        return [files[pattern]], []
    if not is_deep:
        files = files | tree.files_below([folder for folder in tree.folders(parent) if glob.matches(folder)])
    covered = sorted(filter(glob.covers, files))
    paths = [path for path in covered if not is_ruled_out(path, glob, _NOT_DATA)]
    chosen = {path for path in paths if glob.chooses_extension and glob.matches(path)}
    kept = sorted(chosen.union(_without_strays(paths, format)))
    if not kept:
        raise DataError(f"{tree.repo} has no file that matches `{pattern}` at commit {tree.commit[:8]}. Check `files`.")
    passed_over = set(covered).difference(kept)
    named = {path for path in passed_over.intersection(paths) if not NEVER_DATA.search(path)}
    data = [files[path] for path in kept]
    if format in (None, "text"):
        refuse_to_skip_documents("files", pattern, [files[path] for path in sorted(named)], data)
    return data, sorted(named.union(like_the_data(passed_over, kept)))


def _without_strays(paths: list[str], format: str | None) -> list[str]:
    """Leave out the pictures and scripts that a repository also holds."""
    if format in ("llmc", "megatron"):
        return [path for path in paths if extension_of(path) in ("bin", "idx")]
    kinds = {path: EXTENSIONS.get(extension_of(path)) for path in paths}
    texts = [path for path in paths if kinds[path] == "text"]
    tables = [path for path in paths if kinds[path] not in ("text", None)]
    if texts and all(map(RARELY_DATA.search, tables)):
        return texts
    return (texts if format == "text" else tables or texts) or paths

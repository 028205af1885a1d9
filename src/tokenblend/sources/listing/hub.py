"""Pins a Hub dataset to a commit and lists its files, which are then read by range like any others."""

import posixpath
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from tokenblend.errors import DataError, TransientError, http_status, redact
from tokenblend.fs.filesystems import with_retries
from tokenblend.hashing import key_of
from tokenblend.sources.extensions import EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.hub_errors import naming_faults
from tokenblend.sources.listing.globs import expand_braces, glob_regex
from tokenblend.sources.listing.splits import Split, choose_splits, listing_of
from tokenblend.spec.model import Entry
from tokenblend.store.layout import Store
from tokenblend.store.records import read_record, write_record

_NOT_DATA = re.compile(r"(^|/)(\.|dataset_(infos?|dict)\.json$|state\.json$|(readme|licen[cs]e)(\.\w+)?$)", re.I)
_TIMEOUT_SECONDS = 60
T = TypeVar("T")


def list_dataset(entry: Entry, store: Store, held_out_split: str | None) -> Listing:
    from huggingface_hub import is_offline_mode

    repo, memos = entry.hf_dataset or "", store.memos("datasets")
    name = key_of(repo, entry.revision, entry.config, entry.split, entry.files, entry.format, held_out_split)
    last = read_record(memos, name, Listing)
    if last and last.commit == entry.revision:
        return last
    if last and is_offline_mode():
        return _earlier_listing(repo, last, "HF_HUB_OFFLINE is set")
    try:
        commit = commit_of(repo, entry.revision, retry_unreachable=last is None)
    except TransientError:
        if last is None:
            raise
        return _earlier_listing(repo, last, "The Hub cannot be reached")
    if last and last.commit == commit:
        return last
    if entry.files:
        files = (file for pattern in entry.files for file in _matching(repo, commit, pattern, entry.format))
        listing = Listing(list({file.url: file for file in files}.values()))
    else:
        splits = with_retries(lambda: choose_splits(repo, commit, entry, held_out_split), "the Hub")
        listing = listing_of(repo, commit, splits, _files_of(repo, commit, splits))
    listing.commit = commit
    write_record(memos, name, listing)
    return listing


def _earlier_listing(repo: str, last: Listing, why: str) -> Listing:
    note = f"{why}, so {repo} is used as it was at commit {last.commit}."
    return msgspec.structs.replace(last, warnings=[*last.warnings, note])


def _call_hub(repo: str, request: Callable[[], T]) -> T:
    with naming_faults(repo, f"Cannot list {repo}", "Check HF_TOKEN and HF_ENDPOINT."):
        return request()


def commit_of(repo: str, revision: str | None, retry_unreachable: bool) -> str:
    from huggingface_hub import HfApi

    def request() -> str:
        timeout = _TIMEOUT_SECONDS if retry_unreachable else 10
        return HfApi().dataset_info(repo, revision=revision, timeout=timeout, expand=["sha"]).sha or ""

    if not retry_unreachable:  # with a listing to fall back on, only a Hub that answers at all is worth waiting for
        try:
            return _call_hub(repo, request)
        except TransientError as error:
            if not http_status(error.__cause__ or error):
                raise
    return with_retries(lambda: _call_hub(repo, request), "the Hub")


def _tree(repo: str, commit: str, folder: str, recursive: bool) -> dict[str, InputFile]:
    from huggingface_hub import HfApi, RepoFile
    from huggingface_hub.errors import EntryNotFoundError

    def request() -> dict[str, InputFile]:
        items = HfApi().list_repo_tree(repo, folder or None, recursive=recursive, revision=commit, repo_type="dataset")
        try:
            files = [item for item in items if isinstance(item, RepoFile)]
        except EntryNotFoundError:
            return {}
        return {
            file.path: InputFile(
                f"hub://{repo}@{commit}/{file.path}",
                file.path,
                file.size,
                file.lfs.sha256 if file.lfs else file.blob_id,
            )
            for file in files
        }

    return with_retries(lambda: _call_hub(repo, request), "the Hub")


def _matching(repo: str, commit: str, pattern: str, format: str | None) -> list[InputFile]:
    found = []
    for one in expand_braces(pattern.removeprefix("./").strip("/")):
        fixed = re.split(r"[*?\[]", one)[0]
        folder = posixpath.dirname(fixed)
        files = _tree(repo, commit, folder, recursive="/" in one[len(fixed) :] or "**" in one)
        if one in files:
            found.append(files[one])
            continue
        if fixed == one:
            files, one = _tree(repo, commit, fixed, recursive=True), f"{fixed}/**"
        paths = sorted(filter(glob_regex(one).match, files))
        if not (paths := _without_strays(paths, format, extension_chosen=bool(re.search(r"\.\w+$", one)))):
            shown = one.removesuffix("/**")
            raise DataError(f"{repo} has no file that matches `{shown}` at commit {commit[:8]}. Check `files`.")
        found += [files[path] for path in paths]
    return found


def _without_strays(paths: list[str], format: str | None, extension_chosen: bool) -> list[str]:
    """Leave out the card, pictures and scripts that a repository also holds."""
    paths = [path for path in paths if not _NOT_DATA.search(path)]
    if extension_chosen:
        return paths
    if format in ("llmc", "megatron"):
        return [path for path in paths if extension_of(path) in ("bin", "idx")]
    kinds = {path: EXTENSIONS.get(extension_of(path)) for path in paths}
    texts = [path for path in paths if kinds[path] == "text"]
    tables = [path for path in paths if kinds[path] not in ("text", None)]
    return (texts if format == "text" else tables or texts) or paths


def _files_of(repo: str, commit: str, splits: list[Split]) -> dict[str, InputFile]:
    """Describe each data file of the splits, under the URL that `datasets` gave it."""
    paths = {url: url.partition(f"@{commit}/")[2] for split in splits for url in split.urls}
    files: dict[str, InputFile] = {}
    for folder in sorted({posixpath.dirname(path) for path in paths.values()}):
        files |= _tree(repo, commit, folder, recursive=False)
    for url in (url for url, path in paths.items() if path not in files):
        raise DataError(f"The card of {repo} names {redact(url)}, which is not in its commit. Read that with `path`.")
    return {url: files[path] for url, path in paths.items()}

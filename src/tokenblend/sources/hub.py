"""Hub datasets: pinned to a commit, then read as plain files by range."""

import contextlib
import posixpath
import re
from collections.abc import Iterator

import msgspec

from tokenblend.errors import DataError, TransientError, http_status, is_transient
from tokenblend.hashing import key_of
from tokenblend.sources.files import InputFile, Listing
from tokenblend.sources.globs import expand_braces, glob_regex
from tokenblend.sources.splits import Split, choose_splits, listing_of
from tokenblend.spec.model import Entry
from tokenblend.storage.filesystems import with_retries
from tokenblend.store import Store, read_record, write_record

_URL = re.compile(r"hub://([^@]+)@(\w+)/(.*)", re.DOTALL)
_TIMEOUT_SECONDS = 60


def list_dataset(entry: Entry, store: Store, held_out_split: str | None) -> Listing:
    repo, memos = entry.hf_dataset or "", store.memos("datasets")
    name = key_of(repo, entry.revision, entry.config, entry.split, entry.files, held_out_split)
    last = read_record(memos, name, Listing)
    if last and last.commit == entry.revision:
        return last
    try:
        commit = _commit(repo, entry.revision, patient=last is None)
    except TransientError:
        if last is None:
            raise
        note = f"The Hub cannot be reached, so {repo} is used as it was at commit {last.commit}."
        return msgspec.structs.replace(last, warnings=[*last.warnings, note])
    if last and last.commit == commit:
        return last
    with _worded(repo):
        if entry.files:
            listing = Listing([file for pattern in entry.files for file in _matching(repo, commit, pattern)])
        else:
            splits = choose_splits(repo, commit, entry, held_out_split)
            listing = listing_of(repo, commit, splits, _files_of(repo, commit, splits))
    listing.commit = commit
    write_record(memos, name, listing)
    return listing


def fetch_range(file: InputFile, start: int, end: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    match = _URL.fullmatch(file.url)
    assert match
    url = hf_hub_url(match[1], match[3], repo_type="dataset", revision=match[2])
    headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with _worded(match[1], keep_transient=True):
        response = get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True)
        hf_raise_for_status(response)
    return response.content if response.status_code == 206 else response.content[start:end]


@contextlib.contextmanager
def _worded(repo: str, keep_transient: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind, status = type(error).__name__, http_status(error)
        if is_transient(error) and not keep_transient:
            why = (
                "is limiting our requests (setting HF_TOKEN raises the limit)" if status == 429 else "cannot be reached"
            )
            raise TransientError(f"The Hub {why} for {repo}: {error}") from None
        if kind == "GatedRepoError" or status == 403 or (kind == "DatasetNotFoundError" and "gated" in str(error)):
            raise DataError(
                f"{repo} is gated. Accept its terms at https://huggingface.co/datasets/{repo}, then set HF_TOKEN."
            ) from None
        if kind == "RevisionNotFoundError":
            raise DataError(f"{repo} has no such revision. Check `revision`.") from None
        if kind in ("RepositoryNotFoundError", "DatasetNotFoundError", "HFValidationError") or status == 401:
            raise DataError(
                f"The dataset {repo} was not found on the Hub. Check `hf_dataset`; if it is private, set HF_TOKEN."
            ) from None
        raise


def _commit(repo: str, revision: str | None, patient: bool) -> str:
    from huggingface_hub import HfApi

    def ask() -> str:
        return HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS if patient else 10).sha or ""

    with _worded(repo):
        try:
            return ask()
        except Exception as error:
            # With a listing to fall back on, only a Hub that answers at all is worth waiting for.
            if not is_transient(error) or not (patient or http_status(error)):
                raise
            return with_retries(ask)


def _tree(repo: str, commit: str, folder: str, recursive: bool) -> dict[str, InputFile]:
    from huggingface_hub import HfApi, RepoFile
    from huggingface_hub.errors import EntryNotFoundError

    def ask() -> dict[str, InputFile]:
        items = HfApi().list_repo_tree(repo, folder or None, recursive=recursive, revision=commit, repo_type="dataset")
        return {
            item.path: InputFile(
                f"hub://{repo}@{commit}/{item.path}",
                item.path,
                item.size,
                item.lfs.sha256 if item.lfs else item.blob_id,
            )
            for item in items
            if isinstance(item, RepoFile)
        }

    try:
        return with_retries(ask)
    except EntryNotFoundError:
        return {}


def _matching(repo: str, commit: str, pattern: str) -> list[InputFile]:
    found = []
    for one in expand_braces(pattern.removeprefix("./")):
        folder = posixpath.dirname(re.split(r"[*?\[]", one)[0])
        files = _tree(repo, commit, folder, recursive="/" in one[len(folder) + 1 :] or "**" in one)
        matches = glob_regex(one).match
        if not (paths := sorted(path for path in files if path == one or matches(path))):
            raise DataError(f"{repo} has no file that matches `{one}` at commit {commit[:8]}. Check `files`.")
        found += [files[path] for path in paths]
    return found


def _files_of(repo: str, commit: str, splits: list[Split]) -> dict[str, InputFile]:
    """Each data file of the splits, under the URL that `datasets` gave it."""
    paths = {url: url.partition(f"@{commit}/")[2].split("::")[-1] for split in splits for url in split.urls}
    if not all(paths.values()):
        raise DataError(f"A local folder named {repo} hides the Hub's dataset. Rename it, or write ./{repo} to use it.")
    files: dict[str, InputFile] = {}
    for folder in sorted({posixpath.dirname(path) for path in paths.values()}):
        files |= _tree(repo, commit, folder, recursive=False)
    return {url: files[path] for url, path in paths.items()}

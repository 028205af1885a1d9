"""Finds a short value of `path` that names some files and no others."""

import os
import posixpath
import re
from collections.abc import Iterator

from tokenblend.errors import DataError
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import expand_braces, find_files, split_glob
from tokenblend.sources.listing.split_names import unnamed_evaluation
from tokenblend.sources.listing.strays import without_strays

_SPECIAL = re.compile(r"[*?\[\]{}]")


def shortest_paths(files: list[InputFile], format: str | None) -> str | list[str]:
    urls = sorted(file.url for file in files)
    paths = [url.removesuffix(".bin") for url in urls] if format == "megatron" else list(_paths(urls, format))
    return paths[0] if len(paths) == 1 else paths


def _paths(urls: list[str], format: str | None) -> Iterator[str]:
    if len(urls) == 1:
        yield urls[0]
        return
    folder = os.path.commonprefix(urls).rpartition("/")[0]
    if pattern := next((one for one in _patterns(folder, urls) if _matches(one, format) == urls), None):
        yield pattern
        return
    by_child: dict[str, list[str]] = {}
    for url in urls:
        by_child.setdefault(url[len(folder) + 1 :].partition("/")[0], []).append(url)
    for some in by_child.values():
        yield from _paths(some, format)


def _patterns(folder: str, urls: list[str]) -> Iterator[str]:
    """Yield globs from the widest on. The whole folder is not among them: a blend file may come to lie in it."""
    names = [posixpath.basename(url) for url in urls]
    deeper = "**/" if any(posixpath.dirname(url) != folder for url in urls) else ""
    ending = os.path.commonprefix([name[::-1] for name in names])[::-1]
    extension = match[0] if (match := re.search(r"\.\w+(\.(gz|gzip|zst|zstd|xz|bz2))?$", ending)) else ""
    start = os.path.commonprefix(names).rstrip("0123456789")
    for before, after in (("", extension), (start, extension), (f"{start}[0-9]", extension), (start, ending), ("", "")):
        if not _SPECIAL.search(before.removesuffix("[0-9]") + after):
            yield f"{folder}/{deeper}{before}*{after}"


def _matches(pattern: str, format: str | None) -> list[str]:
    """List what a run would read. An empty JSON Lines file stays within the glob, so that the run reports it."""
    urls = []
    for path in expand_braces(pattern):
        try:
            kept = without_strays(path, find_files(path, {}), format)[0]
        except DataError:
            return []
        if unnamed_evaluation([file.name for file in kept], *split_glob(path)):
            return []
        urls += [file.url for file in kept if not _is_empty_jsonl(file)]
    return sorted(urls)


def _is_empty_jsonl(file: InputFile) -> bool:
    return bool(file.stamp) and not file.size_bytes and file.name.endswith((".jsonl", ".json"))

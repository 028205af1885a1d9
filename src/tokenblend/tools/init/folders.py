"""Sorts the files below some paths into sources, and finds a short `path` for each."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import TypeVar

import msgspec

from tokenblend.errors import DataError, TokenblendError, explain
from tokenblend.sources.extensions import COMPRESSED_NAME, EXTENSIONS, extension_of
from tokenblend.sources.files import InputFile
from tokenblend.sources.listing.globs import expand_braces, find_files, split_glob
from tokenblend.sources.listing.split_names import SPLIT_WORD, Purpose, purposes_of, unnamed_evaluation
from tokenblend.sources.listing.strays import NEVER_DATA, RARELY_DATA, are_more_than_notes, without_strays
from tokenblend.tools.init.found import Findings, FoundSource
from tokenblend.tools.init.shapes import Shape, shape_of, source_of

T = TypeVar("T")
Key = TypeVar("Key")
_SHARD_NUMBER = re.compile(r"^\w+=[\d-]+$|-of-\d+|(?<![a-z0-9])(\d+|[0-9a-f]{16,})(?![a-z0-9])|\d{3,}", re.IGNORECASE)
_FILLER = re.compile(r"(?<![a-z])(part|shard|chunk)s?\d*(?![a-z])", re.IGNORECASE)
_PROJECT_FILE = re.compile(r"(^|/)((requirements[^/]*|constraints|CMakeLists)\.txt|package(-lock)?\.json)$")
_MOST_SOURCES = 24
"""More folders or differently named files than this are taken for the parts of one source."""
_ALL_OPENED, _SOME_OPENED = 48, 12
_MEGATRON = Shape("tokens", (("format", "megatron"), ("tokenized_with", "")))
_SPECIAL = re.compile(r"[*?\[\]{}]")


def find_sources(root: str, files: list[InputFile], were_named: bool, findings: Findings) -> None:
    """Add the sources among `files`, whose names are relative to `root`."""
    files = files if were_named else _without_strays(files, findings)
    urls = {file.url for file in files}
    files = [file for file in files if not (file.url.endswith(".idx") and f"{file.url[:-4]}.bin" in urls)]
    purposes = purposes_of(file.name for file in files)
    sources: list[FoundSource] = []
    for_evaluation = []
    for name, unit in _units(root, files, purposes).items():
        shapes = _shapes(unit, urls, findings)
        texts = [file for file in unit if file.url in shapes and shapes[file.url].is_plain_text]
        structured = [file for file in unit if file.url in shapes and not shapes[file.url].is_plain_text]
        if structured and not were_named and not are_more_than_notes(texts, structured):
            findings.skip([file.shown for file in texts], "plain text beside structured data. Name it to include it")
            shapes = {file.url: shapes[file.url] for file in structured}
        for pairs in _grouped(
            ((shapes[file.url], file) for file in unit if file.url in shapes), itemgetter(0)
        ).values():
            alike, members = [shape for shape, _ in pairs], [file for _, file in pairs]
            splits = _grouped(members, lambda file: purposes.get(file.name, "train"))
            if train := splits.get("train"):
                sources.append(_source(name, alike, train, splits.get("valid", [])))
                if test := splits.get("test"):
                    findings.skip([file.shown for file in test], "test data, to be kept out of training")
                    findings.evaluation.append(_source(f"{name}-test", alike, test, []))
            else:
                for_evaluation.append((name, alike, members))
    for name, alike, members in for_evaluation:
        if sources:
            findings.skip([file.shown for file in members], "named like evaluation data. Name it alone to train on it")
            findings.evaluation.append(_source(name, alike, members, []))
        else:
            findings.sources.append(_source(name, alike, members, []))
            findings.sources[-1].notes.append("Its files are named like evaluation data, and would be trained on.")
    findings.sources += sources


def _source(name: str, shapes: list[Shape], train: list[InputFile], valid: list[InputFile]) -> FoundSource:
    format = dict(shapes[0].keys).get("format")
    source = source_of(name, {"path": _shortest_paths(train, format)}, shapes, train)
    if valid:
        source.keys["validation"] = {"path": _shortest_paths(valid, format)}
    return source


def _grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _without_strays(files: list[InputFile], findings: Findings) -> list[InputFile]:
    patterns = (NEVER_DATA, RARELY_DATA, _PROJECT_FILE)
    strays = {file.url: file.shown for file in files if any(pattern.search(file.name) for pattern in patterns)}
    findings.skip(list(strays.values()), "not data, by the name")
    return [file for file in files if file.url not in strays]


def _plain(part: str, is_split: bool) -> str:
    """Remove from a name what tells a source's shards and splits apart."""
    part = _FILLER.sub("", _SHARD_NUMBER.sub("", SPLIT_WORD.sub("", part) if is_split else part))
    return re.sub(r"([-_. =])[-_. =]+", r"\1", part).strip("-_. =")


def _units(root: str, files: list[InputFile], purposes: dict[str, Purpose]) -> dict[str, list[InputFile]]:
    """Group files by the first folder in which they differ, or by their own name if they lie above those folders."""

    def parts(file: InputFile) -> list[str]:
        *folders, name = file.name.split("/")
        stem = posixpath.splitext(COMPRESSED_NAME.sub("", name))[0]
        is_document = EXTENSIONS.get(extension_of(name)) == "text" and len(in_folder[posixpath.dirname(file.name)]) > 1
        *plain_folders, plain_stem = (_plain(part, file.name in purposes) for part in (*folders, stem))
        return [*filter(None, plain_folders), "" if is_document else plain_stem]

    texts = (file for file in files if EXTENSIONS.get(extension_of(file.name)) == "text")
    in_folder = defaultdict(list, _grouped(texts, lambda file: posixpath.dirname(file.name)))
    named = {file.url: parts(file) for file in files}
    shared = os.path.commonprefix([names[:-1] for names in named.values()])
    whole = next((name for name in reversed(shared) if name != "data"), None) or posixpath.basename(root) or "data"
    units = _grouped(files, lambda file: named[file.url][len(shared)] or whole)
    return {whole: files} if len(units) > _MOST_SOURCES else units


def _shapes(files: list[InputFile], urls: set[str], findings: Findings) -> dict[str, Shape]:
    """Give each usable file's shape. Of many files of one type a few are opened, unless those differ."""

    def look(file: InputFile) -> Shape | str:
        try:
            if not file.stamp or not file.size_bytes:
                raise DataError("it is empty" if file.stamp else "it is a broken link or not a regular file")
            return _MEGATRON if f"{file.url.removesuffix('.bin')}.idx" in urls else shape_of(file)
        except Exception as error:
            return reason_of(explain(error), file)

    found: dict[str, Shape | str] = {}
    for members in _grouped(files, lambda file: extension_of(file.name)).values():
        step = 1 if len(members) <= _ALL_OPENED else len(members) // _SOME_OPENED
        opened = {file.url: look(file) for file in members[::step]}
        shared = next(iter(opened.values())) if len(set(opened.values())) == 1 else None
        for file in members:
            found[file.url] = opened.get(file.url) or (shared if file.size_bytes else None) or look(file)
    for file in files:
        if isinstance(reason := found[file.url], str):
            findings.skip([file.shown], reason)
    return {url: shape for url, shape in found.items() if isinstance(shape, Shape)}


def reason_of(error: TokenblendError, file: InputFile) -> str:
    """Word an error without its file's name, so that files with one fault are listed together."""
    if str(error).startswith("Cannot tell what kind"):
        return "not a type of file that tokenblend knows. For plain text, add a source with `format: text`"
    return str(error).replace(file.shown, "it").rstrip(".")


def below(folder: str, files: Iterable[InputFile]) -> Iterator[InputFile]:
    """Name files from `folder` on."""
    return (msgspec.structs.replace(file, name=file.url[len(folder) :].lstrip("/")) for file in files)


def _shortest_paths(files: list[InputFile], format: str | None) -> str | list[str]:
    urls = sorted(file.url for file in files)
    paths = [url.removesuffix(".bin") for url in urls] if format == "megatron" else list(_paths(urls, format))
    return paths[0] if len(paths) == 1 else paths


def _paths(urls: list[str], format: str | None) -> Iterator[str]:
    if len(urls) == 1:
        yield urls[0]
        return
    folder = os.path.commonprefix(urls).rpartition("/")[0]
    if pattern := next((glob for glob in _patterns(folder, urls) if _matches(glob, format) == urls), None):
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

"""Checks a published blend's bytes against its manifest."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DataError, redact
from tokenblend.formats.exports import export_format
from tokenblend.formats.prefix import Prefix
from tokenblend.fs.checksums import FileSum, check_piece, check_size
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.spec.loading import absolute
from tokenblend.store.copies import is_copy
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, TOP_LEVEL
from tokenblend.store.manifest import Manifest, SourceRecord, open_stages, open_version
from tokenblend.store.records import Part, read_record
from tokenblend.tools.copy_contents import token_files
from tokenblend.wording import counted


@dataclass
class Verdict:
    version: str
    files: int = 0
    size_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    outside_files: int = 0
    outside_bytes: int = 0
    """The part of `files` and `size_bytes` that lies outside the folder."""
    store: str = ""
    stages: list[str] = field(default_factory=list)
    fix: str | None = None


class _Checker:
    def __init__(self, verdict: Verdict, url: str) -> None:
        self.verdict, self._url = verdict, url

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.verdict.problems.append(str(error))

    def pieces(self, folder: Folder, name: str, expected: FileSum) -> Iterator[bytes]:
        """Yield the file's content, and check it as it is read."""
        check_size(folder, name, expected)
        self.verdict.files += 1
        self.verdict.size_bytes += expected.size_bytes
        if not lies_within(folder.path(name), self._url):
            self.verdict.outside_files += 1
            self.verdict.outside_bytes += expected.size_bytes
        start = 0
        for piece in expected.pieces:
            check_piece(folder.path(name), start, piece, data := folder.read(name, start, start + piece[0]))
            yield data
            start += piece[0]

    def check(self, folder: Folder, name: str, expected: FileSum) -> None:
        for _ in self.pieces(folder, name, expected):
            pass


def lies_within(path: str, folder: str) -> bool:
    path, folder = (os.path.realpath(one) if is_local(one) else one for one in (path, folder))
    return f"{path}/".startswith(f"{folder}/")


def repair_advice(folder: Folder) -> str:
    if is_copy(folder):
        return "`tokenblend copy` from the original into this copy's folder writes the damaged files again."
    return "`tokenblend run --force` on the blend writes these files again."


def store_problem(manifest: Manifest) -> str | None:
    """Say so if none of a version's tokens are there, as on another machine."""
    store = Folder(manifest.store)
    if not (files := token_files(manifest)) or any(store.size_bytes(name) is not None for name in files):
        return None
    if manifest.is_copy:
        return f"The tokens are missing from {redact(manifest.store)}."
    return (
        f"The tokens lie outside this folder, and are missing from the store {redact(manifest.store)}. If the store "
        "has moved, run the blend again. To hand a blend over with its tokens, use `tokenblend copy`."
    )


def verify(url: str) -> Verdict:
    folder, manifest = open_version(url)
    stages = open_stages(folder, manifest) if manifest.stages else {}
    verdict = Verdict(manifest.version, store=redact(manifest.store), stages=list(stages))
    checker = _Checker(verdict, url if lies_within(folder.url, url) or Folder(url).pointer(CURRENT) else folder.url)
    for version in [(folder, manifest), *stages.values()]:
        _check_version(checker, *version)
    output = Folder(url)
    for name in TOP_LEVEL if output.pointer(CURRENT) else ():
        # config.yaml may be the user's own.
        if name != "config.yaml" and output.read_if_there(name) != folder.read_if_there(name):
            verdict.problems.append(f"{output.path(name)} is missing or differs from the current version's.")
    for name, (_, stage) in stages.items() if output.pointer(CURRENT) else ():
        target = (output / STAGES).pointer(name)
        linked = read_record(Folder(absolute(target, output.path(STAGES))), MANIFEST, Manifest) if target else None
        if target and output.is_local and (not linked or linked.version != stage.version):
            verdict.problems.append(f"{output.path(STAGES)}/{name} does not lead to the current version's stage.")
    verdict.problems, verdict.warnings = (list(dict.fromkeys(one)) for one in (verdict.problems, verdict.warnings))
    verdict.fix = repair_advice(folder) if verdict.problems else None
    return verdict


def _check_version(checker: _Checker, folder: Folder, manifest: Manifest) -> None:
    formats = {f"{name}/{shard.name}": name for name, export in manifest.exports.items() for shard in export.shards}
    for name, expected in manifest.files.items():
        with checker.noting():
            checker.check(folder, name, expected)
            if format := formats.get(name):
                _check_export(folder.path(name), format, expected.size_bytes, manifest)
    if problem := store_problem(manifest):
        checker.verdict.problems.append(problem)
        return
    for source in manifest.sources:
        for part in source.train + source.valid:
            with checker.noting():
                _check_part(checker, manifest, source, part)
        with checker.noting():
            _check_share(manifest, source)
    if not checker.verdict.problems:
        _check_leaks(checker.verdict, manifest)


def _check_ids(path: str, stretches: Iterable[NDArray[np.integer]], manifest: Manifest) -> None:
    for ids in stretches:
        if len(ids) and not 0 <= ids.min() <= ids.max() < manifest.tokenizer.vocabulary_size:
            raise DataError(f"{path} holds ids outside the vocabulary of {manifest.tokenizer.vocabulary_size:,}.")


def _check_part(checker: _Checker, manifest: Manifest, source: SourceRecord, part: Part) -> None:
    folder = Folder(manifest.store) / source.merged
    for name, expected in part.files.items():
        if name.endswith(".bin"):
            stretches = (np.frombuffer(data, source.dtype) for data in checker.pieces(folder, name, expected))
            _check_ids(folder.path(name), stretches, manifest)
        else:
            checker.check(folder, name, expected)
    prefix = Prefix(manifest.prefix(source, part))
    documents = sum(len(offsets) - 1 for offsets in prefix.index.offset_blocks())
    if (prefix.tokens, documents) != (part.tokens, part.documents):
        raise DataError(
            f"{prefix.index.path} has {prefix.tokens:,} tokens in {documents:,} documents; the manifest says otherwise."
        )


def _check_export(path: str, format: str, size_bytes: int, manifest: Manifest) -> None:
    with open_input(InputFile(path, path, size_bytes, "")) as file:
        _check_ids(path, (stretch.ids for stretch in export_format(format).read(path, file, size_bytes)[1]), manifest)


def _check_share(manifest: Manifest, source: SourceRecord) -> None:
    tokens = sum(part.tokens for part in source.train)
    longest = 2 ** max((len(part.length_histogram) for part in source.train), default=0)
    asked = source.weight * sum(one.drawn_tokens for one in manifest.sources)
    if abs(source.drawn_tokens - asked) > len(manifest.sources) + 1e-9 * asked or tokens != source.counts.tokens:
        raise DataError(f"{source.name} does not have the share of {source.weight:.2%} that the manifest states.")
    if source.cap and tokens >= source.cap + longest:
        raise DataError(f"{source.name} has {tokens:,} tokens: more than one document past its cap of {source.cap:,}.")


def _document_hashes(manifest: Manifest, source: SourceRecord, parts: list[Part]) -> Iterator[int]:
    for part in parts:
        yield from (
            xxhash.xxh3_64_intdigest(ids.astype("<i4").data)
            for ids in Prefix(manifest.prefix(source, part)).documents()
        )


def _check_leaks(verdict: Verdict, manifest: Manifest) -> None:
    """Look for validation documents in every source's training set, by the files and not by the run's records."""
    holders: dict[int, set[str]] = defaultdict(set)
    for source in manifest.sources:
        for hash in _document_hashes(manifest, source, source.valid):
            holders[hash].add(source.name)
    for source in manifest.sources if holders else []:
        hashes = _document_hashes(manifest, source, source.train)
        for holder, count in Counter(name for hash in hashes for name in holders.get(hash, ())).items():
            finding = f"{source.name} trains on {counted(count, 'document')} of the validation set of {holder}."
            if holder == source.name:
                verdict.problems.append(finding)
            else:
                verdict.warnings.append(f"{finding} Run the blend again to leave them out.")

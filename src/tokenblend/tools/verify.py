"""Checks a published blend's bytes against its manifest."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DataError
from tokenblend.formats.exports import export_format
from tokenblend.formats.prefix import Prefix
from tokenblend.fs.checksums import FileSum
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.store.layout import CURRENT, TOP_LEVEL
from tokenblend.store.manifest import Manifest, SourceRecord, open_blend
from tokenblend.store.records import Part
from tokenblend.wording import counted


@dataclass
class Verdict:
    version: str
    files: int = 0
    size_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.problems.append(str(error))

    def pieces(self, folder: Folder, name: str, expected: FileSum) -> Iterator[bytes]:
        """Yield the file's content, and check it as it is read."""
        path, size = folder.path(name), folder.size_bytes(name)
        if size is None:
            raise DataError(f"{path} is missing.")
        if size != expected.size_bytes:
            raise DataError(f"{path} has {size:,} bytes, and should have {expected.size_bytes:,}.")
        self.files, self.size_bytes, start = self.files + 1, self.size_bytes + size, 0
        for piece_bytes, piece_sum in expected.pieces:
            if checksum(data := folder.read(name, start, start + piece_bytes)) != piece_sum:
                raise DataError(f"{path} fails its checksum between bytes {start:,} and {start + piece_bytes:,}.")
            yield data
            start += piece_bytes

    def check(self, folder: Folder, name: str, expected: FileSum) -> None:
        for _ in self.pieces(folder, name, expected):
            pass


def verify(url: str) -> Verdict:
    folder, manifest = open_blend(url)
    verdict = Verdict(manifest.version)
    for name, expected in manifest.files.items():
        with verdict.noting():
            verdict.check(folder, name, expected)
            if (format := name.partition("/")[0]) in manifest.exports:
                _check_export(folder.path(name), format, expected.size_bytes, manifest)
    for source in manifest.sources:
        for part in source.train + source.valid:
            with verdict.noting():
                _check_part(verdict, manifest, source, part)
        with verdict.noting():
            _check_share(manifest, source)
    if not verdict.problems:
        _check_leaks(verdict, manifest)
    output = Folder(url)
    for name in TOP_LEVEL if output.pointer(CURRENT) else ():
        if name != "config.yaml" and output.read_if_there(name) != folder.read_if_there(
            name
        ):  # that may be the user's own
            verdict.problems.append(f"{output.path(name)} is missing or differs from the current version's.")
    return verdict


def _check_ids(path: str, stretches: Iterable[NDArray[np.integer]], manifest: Manifest) -> None:
    for ids in stretches:
        if len(ids) and not 0 <= ids.min() <= ids.max() < manifest.tokenizer.vocabulary_size:
            raise DataError(f"{path} holds ids outside the vocabulary of {manifest.tokenizer.vocabulary_size:,}.")


def _check_part(verdict: Verdict, manifest: Manifest, source: SourceRecord, part: Part) -> None:
    folder = Folder(manifest.store) / source.merged
    for name, expected in part.files.items():
        if name.endswith(".bin"):
            stretches = (np.frombuffer(data, source.dtype) for data in verdict.pieces(folder, name, expected))
            _check_ids(folder.path(name), stretches, manifest)
        else:
            verdict.check(folder, name, expected)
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

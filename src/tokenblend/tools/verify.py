"""Checks a published blend's bytes against its manifest."""

import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend.errors import DataError, redact
from tokenblend.export.formats.format import format_class
from tokenblend.fs.checksums import DamagedFile, FileSum, check_file
from tokenblend.fs.folder import Folder
from tokenblend.fs.overlap import at_once, each
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.spec.loading import absolute
from tokenblend.store.annotations import open_annotated
from tokenblend.store.inputs import read_inputs
from tokenblend.store.layout import CURRENT, MANIFEST, STAGES, TOP_LEVEL, Store
from tokenblend.store.manifest import (
    Manifest,
    SourceRecord,
    describe_stray,
    open_stages,
    open_version,
    repair_advice,
    stray_shards,
)
from tokenblend.store.predictions import CacheFile, read_file
from tokenblend.store.prefixes import Prefix
from tokenblend.store.records import Part, Tokenized, read_record
from tokenblend.store.tokenizers import Tokenizer
from tokenblend.tools.gc_versions import registration_problem
from tokenblend.tools.stored_files import annotation_entries, lies_within, open_origins, origin_files, store_problem
from tokenblend.wording import counted

T = TypeVar("T")
_SMALL_BYTES = 8 << 20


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


def _run_all(url: str, calls: Sequence[tuple[int, Callable[[], T]]]) -> list[T]:
    """Make calls that each read so many bytes: small ones at the same time, large ones in turn to bound the memory."""
    small = [call for size_bytes, call in calls if size_bytes <= _SMALL_BYTES]
    results = iter(each(lambda call: call(), small, at_once(url)))
    return [next(results) if size_bytes <= _SMALL_BYTES else call() for size_bytes, call in calls]


def _size_of(parts: Iterable[Part]) -> int:
    return sum(file.size_bytes for part in parts for file in part.files.values())


class _Checker:
    def __init__(self, verdict: Verdict, url: str) -> None:
        self.verdict, self._url, self._counting = verdict, url, threading.Lock()
        self._predictions: set[str] = set()

    def note_problems(self, url: str, checks: Sequence[tuple[int, Callable[[], None]]]) -> None:
        def problem_of(check: Callable[[], None]) -> str | None:
            try:
                check()
            except DataError as error:
                return str(error)
            return None

        problems = _run_all(url, [(size_bytes, functools.partial(problem_of, check)) for size_bytes, check in checks])
        self.verdict.problems += filter(None, problems)

    def check(self, folder: Folder, name: str, expected: FileSum, look: Callable[[bytes], None] | None = None) -> None:
        """Check a file against its checksums, and show each piece to `look`."""
        check_file(folder, name, expected, look)
        self._count(folder.path(name), expected.size_bytes)

    def check_predictions(self, store: Folder, entry: str) -> None:
        """Check a table, and note the problems of the files that it leads to. Other tables may lead to them too."""
        annotated = open_annotated(store, entry)
        cache = store / annotated.cache

        def check_contexts(file: CacheFile) -> None:
            read_file(cache, file)
            self._count(cache.path(file.name), file.size_bytes)

        files = [file for file in annotated.files if cache.path(file.name) not in self._predictions]
        self._predictions.update(cache.path(file.name) for file in files)
        self.note_problems(store.url, [(file.size_bytes, functools.partial(check_contexts, file)) for file in files])
        self.check(store / entry, annotated.table, annotated.table_sum)

    def _count(self, path: str, size_bytes: int) -> None:
        with self._counting:
            self.verdict.files += 1
            self.verdict.size_bytes += size_bytes
            if not lies_within(path, self._url):
                self.verdict.outside_files += 1
                self.verdict.outside_bytes += size_bytes


def verify(url: str) -> Verdict:
    try:
        folder, manifest = open_version(url)
        stages = open_stages(folder, manifest) if manifest.stages else {}
    except DamagedFile as damage:
        return Verdict("", problems=[str(damage)])
    verdict = Verdict(manifest.version, store=redact(manifest.store), stages=list(stages))
    checker = _Checker(verdict, url if lies_within(folder.url, url) or Folder(url).pointer(CURRENT) else folder.url)
    for version in [(folder, manifest), *stages.values()]:
        _check_version(checker, *version)
    output = Folder(url)
    is_output = bool(output.pointer(CURRENT))
    names = [name for name in TOP_LEVEL if is_output and name != "config.yaml"]  # that may be the user's own
    same = output.each(lambda name: output.read_if_there(name) == folder.read_if_there(name), names)
    for name in (name for name, is_same in zip(names, same, strict=True) if not is_same):
        verdict.problems.append(f"{output.path(name)} is missing or differs from the current version's.")
    for name, (_, stage) in stages.items() if is_output else ():
        target = (output / STAGES).pointer(name)
        linked = read_record(Folder(absolute(target, output.path(STAGES))), MANIFEST, Manifest) if target else None
        if target and output.is_local and (not linked or linked.version != stage.version):
            verdict.problems.append(f"{output.path(STAGES)}/{name} does not lead to the current version's stage.")
    problem = None if verdict.problems else registration_problem(manifest)
    if problem:
        verdict.warnings.append(problem)
    verdict.problems = list(dict.fromkeys(verdict.problems))
    verdict.warnings = list(dict.fromkeys(verdict.warnings))
    verdict.fix = repair_advice(folder) if verdict.problems else None
    return verdict


def _check_version(checker: _Checker, folder: Folder, manifest: Manifest) -> None:
    formats = {f"{name}/{shard.name}": name for name, export in manifest.exports.items() for shard in export.shards}

    def check_own(name: str, expected: FileSum) -> None:
        checker.check(folder, name, expected)
        if format := formats.get(name):
            _check_export(folder.path(name), format, expected.size_bytes, manifest)

    files = [(file.size_bytes, functools.partial(check_own, name, file)) for name, file in manifest.files.items()]
    checker.note_problems(folder.url, files)
    strays = stray_shards(folder, manifest)
    checker.verdict.problems += [f"{describe_stray(folder.path(name))} Remove it." for name in strays]
    if problem := store_problem(manifest):
        checker.verdict.problems.append(problem)
        return
    checks: list[tuple[int, Callable[[], None]]] = []
    for source in manifest.sources:
        for part in source.train + source.valid:
            checks.append((_size_of([part]), functools.partial(_check_part, checker, manifest, source, part)))
        checks.append((0, functools.partial(_check_share, manifest, source)))
    if not manifest.is_copy:  # a copy lists these among its own files
        checks += [(0, functools.partial(_check_origins, manifest, source)) for source in manifest.sources]
        checks.append((0, functools.partial(_check_records, folder, manifest)))
    checker.note_problems(manifest.store, checks)
    for entry in annotation_entries(manifest):
        check = functools.partial(checker.check_predictions, Folder(manifest.store), entry)
        checker.note_problems(manifest.store, [(0, check)])
    if not checker.verdict.problems:
        _check_leaks(checker.verdict, manifest)


def _check_origins(manifest: Manifest, source: SourceRecord) -> None:
    store = Folder(manifest.store)
    for name, expected in origin_files(open_origins(store, source.origins)).items() if source.origins else ():
        check_file(store, name, expected)


def _check_records(folder: Folder, manifest: Manifest) -> None:
    """Check what `trace` and `copy` read of the store. They can do without it, so what is absent is no fault."""
    store = Store(Folder(manifest.store))

    def check_record(entry: Folder, kind: type) -> None:
        if read_record(entry, MANIFEST, kind) is None and entry.size_bytes(MANIFEST) is not None:
            raise DamagedFile(f"{entry.path(MANIFEST)} is damaged.")

    store.root.each(lambda source: check_record(store.root / source.tokenized, Tokenized), manifest.sources)
    try:
        inputs = read_inputs(folder, manifest)
    except DataError:
        return  # it has none, or a damaged one that is named as one of the version's files
    pinned, entry = inputs.header.tokenizer.description, store.tokenizer(inputs.header.tokenizer.folder_key)
    check_record(entry, Tokenizer)
    # A later run may have pinned it again, with other libraries.
    if read_record(entry, MANIFEST, Tokenizer) == pinned:
        for name, expected in pinned.checksums.items():
            check_file(entry, name, FileSum([(pinned.files[name], expected)]))


def _check_ids(path: str, stretches: Iterable[NDArray[np.integer]], manifest: Manifest) -> None:
    for ids in stretches:
        if len(ids) and not 0 <= ids.min() <= ids.max() < manifest.tokenizer.vocabulary_size:
            raise DataError(f"{path} holds ids outside the vocabulary of {manifest.tokenizer.vocabulary_size:,}.")


def _check_part(checker: _Checker, manifest: Manifest, source: SourceRecord, part: Part) -> None:
    folder = Folder(manifest.store) / source.merged

    def check_ids(data: bytes) -> None:
        _check_ids(folder.path(f"{part.name}.bin"), [np.frombuffer(data, source.dtype)], manifest)

    for name, expected in part.files.items():
        checker.check(folder, name, expected, check_ids if name.endswith(".bin") else None)
    prefix = Prefix(manifest.prefix(source, part))
    if prefix.masked and not source.masked:
        raise DataError(
            f"{folder.path(part.name)}.mask is no part of this version, and would be read with it. Remove it."
        )
    documents = sum(len(offsets) - 1 for offsets in prefix.index.offset_blocks())
    if (prefix.tokens, documents) != (part.tokens, part.documents):
        raise DataError(
            f"{prefix.index.path} has {prefix.tokens:,} tokens in {documents:,} documents; the manifest says otherwise."
        )


def _check_export(path: str, format: str, size_bytes: int, manifest: Manifest) -> None:
    with open_input(InputFile(path, path, size_bytes, "")) as file:
        _check_ids(path, (stretch.ids for stretch in format_class(format).read(path, file, size_bytes)[1]), manifest)


def _check_share(manifest: Manifest, source: SourceRecord) -> None:
    tokens = sum(part.tokens for part in source.train)
    longest = 2 ** max((len(part.length_histogram) for part in source.train), default=0)
    asked = source.weight * sum(other.drawn for other in manifest.sources)
    if abs(source.drawn - asked) > len(manifest.sources) + 1e-9 * asked or tokens != source.counts.tokens:
        raise DataError(f"{source.name} does not have the share of {source.weight:.2%} that the manifest states.")
    if source.cap and manifest.target_documents and source.counts.documents > source.cap:
        raise DataError(f"{source.name} has {source.counts.documents:,} documents, over its cap of {source.cap:,}.")
    if source.cap and not manifest.target_documents and tokens >= source.cap + longest:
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

    def held_out(source: SourceRecord) -> list[int]:
        return list(_document_hashes(manifest, source, source.valid))

    def leaks(source: SourceRecord) -> Counter[str]:
        hashes = _document_hashes(manifest, source, source.train if holders else [])
        return Counter(name for hash in hashes for name in holders.get(hash, ()))

    sources, store = manifest.sources, manifest.store
    all_held = _run_all(store, [(_size_of(source.valid), functools.partial(held_out, source)) for source in sources])
    for source, hashes in zip(sources, all_held, strict=True):
        for hash in hashes:
            holders[hash].add(source.name)
    all_leaks = _run_all(store, [(_size_of(source.train), functools.partial(leaks, source)) for source in sources])
    for source, counts in zip(sources, all_leaks, strict=True):
        for holder, count in counts.items():
            finding = f"{source.name} trains on {counted(count, 'document')} of the validation set of {holder}."
            if holder == source.name:
                verdict.problems.append(finding)
            else:
                verdict.warnings.append(f"{finding} Run the blend again to leave them out.")

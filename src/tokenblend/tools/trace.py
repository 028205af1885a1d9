"""Leads from a step, a sample, a document's number or a position in an export to source, file, row and text."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.errors import BlendFileError
from tokenblend.export.formats.megatron import as_printed
from tokenblend.export.formats.megatron_order import Excerpt, MegatronRun, training_samples
from tokenblend.fs.folder import Folder
from tokenblend.report.decoding import decode_document, load_decoder, with_brackets
from tokenblend.selection.origins import locate
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import load_spec
from tokenblend.store.manifest import Manifest, SourceRecord, check_own_files, open_blend, require_token_output
from tokenblend.store.prefixes import Document, Prefix, SequencePlace
from tokenblend.tools.export_positions import Placed, documents_at, documents_in_row, find_file
from tokenblend.tools.load import load
from tokenblend.wording import counted, did_you_mean

_READS_AT_ONCE = 16


@dataclass(frozen=True)
class TracedDocument:
    source: str
    file: str
    row: int | None
    """From 1."""
    id: str
    place: str
    document: int
    """Its number in the source's split, from 0."""
    tokens: int
    start: int
    stop: int
    """Its tokens from `start` up to `stop` are those that were asked for."""
    text: str
    """In a sample, the text of those tokens; else that of the document, or of the piece that the export holds."""


@dataclass(frozen=True)
class TracedSample:
    sample: int | None
    """Its number in a Megatron run or in a dataset of `load`, from 0."""
    documents: list[TracedDocument]


@dataclass(frozen=True)
class Trace:
    version: str
    split: str
    megatron: MegatronRun | None
    samples: list[TracedSample]


class Version(NamedTuple):
    folder: Folder
    manifest: Manifest

    @classmethod
    def open(cls, url: str) -> "Version":
        return cls(*open_blend(url))

    def spec(self) -> Spec:
        check_own_files(self.folder, self.manifest, "config.yaml")
        spec = load_spec(self.folder.path("config.yaml"))
        return spec.stages[self.manifest.stage] if self.manifest.stage else spec


class _Found(NamedTuple):
    source: str
    excerpt: Excerpt
    tokens: int
    shown: NDArray[np.integer]


def _describe(version: Version, split: str, samples: list[list[_Found]]) -> list[list[TracedDocument]]:
    """Add each document's origin and text."""
    numbers = defaultdict(list)
    for found in itertools.chain.from_iterable(samples):
        numbers[found.source].append(found.excerpt.document)
    origins = {
        source.name: iter(locate(Folder(version.manifest.store), source, split, numbers[source.name]))
        for source in version.manifest.sources
        if source.name in numbers
    }
    decode = load_decoder(version.folder / "tokenizer")
    sources = {source.name: source for source in version.manifest.sources}

    def describe(found: _Found) -> TracedDocument:
        origin, (number, start, stop) = next(origins[found.source]), found.excerpt
        where = origin.file, origin.row, origin.id, origin.place
        text = decode(found.shown.tolist())
        if not (source := sources[found.source]).has_token_output:
            document = _document(version.manifest, source, split, number)
            text = with_brackets(decode_document(document, decode, found.tokens, source.kind))
        return TracedDocument(found.source, *where, number, found.tokens, start, stop, text)

    return [list(map(describe, sample)) for sample in samples]


def _parts(manifest: Manifest, source: SourceRecord, split: str) -> list[tuple[str, range]]:
    """List each part's prefix, and the numbers that its documents have in the source."""
    parts = source.train if split == "train" else source.valid
    bounds = itertools.pairwise(itertools.accumulate((part.documents for part in parts), initial=0))
    return [(manifest.prefix(source, part), range(*ends)) for part, ends in zip(parts, bounds, strict=True)]


def trace_samples(version: Version, run: MegatronRun, samples: range) -> Trace:
    """Trace consecutive samples of a Megatron run."""
    manifest = version.manifest
    require_token_output(version.folder.url, manifest)
    parts = [(source.name, *part) for source in manifest.sources for part in _parts(manifest, source, "train")]
    prefixes = [Prefix(prefix) for _, prefix, _ in parts]
    weights = [as_printed(weight) for weight, _ in manifest.weighted_prefixes("train")]
    served = training_samples(weights, [prefix.index for prefix in prefixes], run, samples)

    def read(part: int, excerpt: Excerpt) -> _Found:
        (source, _, numbers), prefix = parts[part], prefixes[part]
        document, tokens, skipped = prefix.index.place_of(excerpt.document)
        first = int(prefix.index.starts_bytes(excerpt.document, excerpt.document + 1)[0]) // prefix.index.token_bytes
        ids = prefix.read(first + excerpt.start, first + excerpt.stop).ids
        return _Found(source, Excerpt(numbers[document], skipped + excerpt.start, skipped + excerpt.stop), tokens, ids)

    with ThreadPoolExecutor(1 if prefixes[0].folder.is_local else _READS_AT_ONCE) as pool:
        found = list(pool.map(lambda sample: [read(sample.prefix, one) for one in sample.excerpts], served))
    return Trace(manifest.version, "train", run, list(map(TracedSample, samples, _describe(version, "train", found))))


def _one_sample(version: Version, split: str, found: list[_Found]) -> Trace:
    return Trace(version.manifest.version, split, None, [TracedSample(None, *_describe(version, split, [found]))])


def trace_document(version: Version, name: str, split: str, number: int) -> Trace:
    """Trace a document by its number in a source's split."""
    sources = {source.name: source for source in version.manifest.sources}
    if name not in sources:
        raise BlendFileError(f"--source: this version has no source `{name}`. {did_you_mean(name, sources, 'sources')}")
    ids = _document(version.manifest, sources[name], split, number).ids
    return _one_sample(version, split, [_Found(name, Excerpt(number, 0, len(ids)), len(ids), ids)])


def _document(manifest: Manifest, source: SourceRecord, split: str, number: int) -> Document:
    parts = _parts(manifest, source, split)
    for prefix, numbers in parts:
        if number in numbers:
            return Prefix(prefix).document(number - numbers.start)
    noun = "training document" if split == "train" else "validation document"
    held = counted(sum(len(numbers) for _, numbers in parts), noun)
    raise BlendFileError(f"--document {number}: {source.name} has {held}, which count from 0.")


def _place_in_source(manifest: Manifest, name: str, split: str, sequence: int) -> SequencePlace:
    """Find the document that has one of a source's sequences, which is what an export counts."""
    source, before = next(one for one in manifest.sources if one.name == name), 0
    for part in source.train if split == "train" else source.valid:
        if sequence < part.sequences:
            place = Prefix(manifest.prefix(source, part)).index.place_of(sequence)
            return place._replace(document=before + place.document)
        sequence, before = sequence - part.sequences, before + part.documents
    raise AssertionError("an export holds only its sources' documents")


def trace_loaded(version: Version, split: str, seq_length: int, seed: int | None, number: int) -> Trace:
    """Trace a sample of `load`."""
    dataset = load(version.folder.url, split, seq_length=seq_length, seed=seed)
    if number >= len(dataset):
        raise BlendFileError(f"--sample {number}: there are {counted(len(dataset), 'sample')}, which count from 0.")
    (source, fragments), ids, found = dataset.fragments(number), dataset[number]["input_ids"], []
    for sequence, start, length in np.column_stack(fragments).tolist():
        document, tokens, skipped = _place_in_source(version.manifest, source, split, sequence)
        found.append(_Found(source, Excerpt(document, skipped + start, skipped + start + length), tokens, ids[:length]))
        ids = ids[length:]
    return Trace(version.manifest.version, split, None, [TracedSample(number, *_describe(version, split, [found]))])


def _trace_placed(version: Version, split: str, documents: list[Placed], tokens: range) -> Trace:
    found = []
    for placed in documents:
        piece, offset = placed.document, placed.offset_tokens
        number, whole_tokens, skipped = _place_in_source(version.manifest, piece.source, split, piece.number)
        start, stop = max(tokens.start - offset, 0), min(tokens.stop, placed.end_tokens) - offset
        skipped, own = skipped + piece.start, len(piece.ids) - placed.padding_tokens
        if skipped + own < whole_tokens:  # the document goes on elsewhere, and padding is no part of it
            start, stop = min(start, own - 1), min(stop, own)
        else:  # a format may add padding or a delimiter
            whole_tokens = skipped + len(piece.ids)
        found.append(_Found(piece.source, Excerpt(number, skipped + start, skipped + stop), whole_tokens, piece.ids))
    return _one_sample(version, split, found)


def trace_tokens(version: Version, path: str, tokens: range) -> Trace:
    """Trace tokens of an exported file."""
    file = find_file(version.manifest, path)
    placed = documents_at(*version, version.spec(), file, tokens)
    return _trace_placed(version, file.shard.split, placed, tokens)


def trace_row(version: Version, path: str, row: int) -> Trace:
    """Trace a row of an exported Parquet file."""
    file = find_file(version.manifest, path)
    placed = documents_in_row(*version, version.spec(), file, row)
    return _trace_placed(version, file.shard.split, placed, range(file.shard.tokens))

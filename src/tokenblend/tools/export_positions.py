"""Finds the documents at a position of an export, by arranging the sources again as its writer did."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.export.formats.format import export_format, format_class
from tokenblend.export.job import ExportJob, describe_export
from tokenblend.export.listed import ListedReader
from tokenblend.export.mixing import ShardReader, planning, run_here
from tokenblend.fs.checksums import check_file
from tokenblend.fs.folder import Folder
from tokenblend.sources.files import InputFile
from tokenblend.sources.opening import open_input
from tokenblend.spec.checked import Spec
from tokenblend.store.exports import ExportCounts, Shard
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.manifest import Manifest
from tokenblend.store.prefixes import Document
from tokenblend.store.records import Tokenized, read_record
from tokenblend.store.tokenizers import stored_tokenizers
from tokenblend.wording import counted, some_of


class ExportedFile(NamedTuple):
    format: str
    shard: Shard

    @property
    def name(self) -> str:
        return f"{self.format}/{self.shard.name}"


class Placed(NamedTuple):
    """A document as a file stores it."""

    document: Document
    row: int
    offset_tokens: int
    """Negative if it began in an earlier file."""
    padding_tokens: int
    """Those that follow it, if it is plain text."""

    @property
    def end_tokens(self) -> int:
        return self.offset_tokens + len(self.document.ids)


def find_file(manifest: Manifest, path: str) -> ExportedFile:
    """Find an exported file by its name, which any part of its path may precede."""
    version = re.search(r"versions/(\w+)/\w+/(train/|valid/)?[^/]+$", path)
    if version and version[1] != manifest.version:
        raise BlendFileError(
            f"--export {redact(path)} is not of version {manifest.version}. Give its own version's folder as DIR."
        )
    files = [ExportedFile(format, shard) for format, export in manifest.exports.items() for shard in export.shards]
    found = [file for file in files if path == file.shard.name or f"/{path}".endswith(f"/{file.name}")]
    if len(found) != 1:
        known = f"Its files are: {some_of((file.name for file in files), 12)}." if files else "It has no exports."
        raise BlendFileError(f"--export {redact(path)} is no exported file of version {manifest.version}. {known}")
    return found[0]


def _job(store: Store, manifest: Manifest, spec: Spec, format: str, pinned: PinnedTokenizer) -> ExportJob:
    records = {
        source.name: read_record(store.root / source.tokenized, MANIFEST, Tokenized) for source in manifest.sources
    }
    with_chat = {name for name, record in records.items() if record and record.has_chat}
    return describe_export(store, spec, pinned, manifest.sources, with_chat, format)


def _original_job(manifest: Manifest, spec: Spec, format: str) -> ExportJob:
    """Find the job that wrote an export. Only one with the same inputs has its key."""
    store = Store(Folder(manifest.store))
    for key, tokenizer in stored_tokenizers(store, manifest.tokenizer.key).items():
        pinned = PinnedTokenizer(manifest.tokenizer.name, None, store.tokenizer(key).url, tokenizer)
        job = _job(store, manifest, spec, format, pinned)
        if job.name == manifest.exports[format].entry:
            return job
    raise DataError(
        f"The store {redact(manifest.store)} no longer has the tokenizer and the records from which the "
        f"{format} export was made, or another release made it. Run the version's config.yaml again."
    )


def _placed(manifest: Manifest, spec: Spec, file: ExportedFile, start_tokens: int = 0) -> Iterator[Placed]:
    """Yield the file's documents that end after a token. The earlier files are only planned, and not arranged."""
    job, shards = _original_job(manifest, spec, file.format), manifest.exports[file.format].shards
    shard_sets = [shard_set for shard_set in job.shard_sets() if shard_set.export.split == file.shard.split]
    number = [shard for shard in shards if shard.split == file.shard.split].index(file.shard)
    with planning(run_here, shard_sets, job.sums, checked=False) as plans:
        extents = ((plan, extent) for plan in plans for extent in plan.extents() if extent.tokens)
        found = next(itertools.islice(extents, number, None), None)
        if found is None:
            raise DataError(f"The sources' tokens do not reach as far as {file.name}. Run `tokenblend verify`.")
        plan, extent = found
        readers: Iterator[ShardReader | ListedReader] = plan.readers([[extent]])
        reader = next(readers)
    export, offset, earlier_rows = plan.shard_set.export, -extent.skip_tokens, 0
    batches = reader.batches(extent, [ExportCounts() for _ in export.sources])
    for batch, row_bounds in plan.shard_set.format.layout(export, extent, batches):
        for index in np.flatnonzero(offset + batch.bounds[1:] > start_tokens).tolist():
            start, end = batch.bounds[index : index + 2].tolist()
            source = export.sources[batch.sources[index]]
            row = earlier_rows + int(np.searchsorted(row_bounds, index, "right")) - 1
            sequence, skipped = int(batch.numbers[index]), int(batch.starts[index])
            document = Document(batch.ids[start:end].copy(), None, source.name, sequence, skipped)
            is_text = source.rows and source.rows.overlong == "split"
            padding = int((batch.mask[start:end] == 0).sum()) if is_text and batch.mask is not None else 0
            yield Placed(document, row, offset + start, padding)
        offset, earlier_rows = offset + len(batch.ids), earlier_rows + len(row_bounds) - 1


def _document_tokens(spec: Spec, file: ExportedFile) -> int:
    return file.shard.tokens - export_format(spec.blend, file.format).closing_tokens()


def _checked(version: Folder, spec: Spec, file: ExportedFile, placed: list[Placed]) -> list[Placed]:
    """Compare the documents with the tokens that the file has in their place."""
    path = version.path(file.name)
    size_bytes = version.size_bytes(file.name)
    if size_bytes is None:
        raise DataError(f"{redact(path)} is missing. `tokenblend run` on the blend writes it again.")
    if not format_class(file.format).holds_tokens:
        check_file(version, file.name, file.shard.file)
        return placed
    start, stop = max(placed[0].offset_tokens, 0), min(placed[-1].end_tokens, _document_tokens(spec, file))
    all_ids = np.concatenate([found.document.ids for found in placed])
    expected = all_ids[start - placed[0].offset_tokens :][: stop - start]
    stored, offset = [expected[:0]], 0
    with open_input(InputFile(path, file.name, size_bytes, "")) as stream:
        for ids, *_ in format_class(file.format).read(redact(path), stream, size_bytes)[1]:
            if offset + len(ids) > start:
                stored.append(ids[max(start - offset, 0) : stop - offset])
            offset += len(ids)
            if offset >= stop:
                break
    if not np.array_equal(np.concatenate(stored), expected):
        raise DataError(f"{redact(path)} does not hold its sources' tokens there. Check it with `tokenblend verify`.")
    return placed


def documents_at(version: Folder, manifest: Manifest, spec: Spec, file: ExportedFile, tokens: range) -> list[Placed]:
    """List the documents that have any of these tokens of the file."""
    held = _document_tokens(spec, file)
    if tokens.stop > held:
        raise BlendFileError(
            f"{file.name} has documents in tokens 0 to {held - 1:,}, and token {tokens.stop - 1:,} was asked for. "
            "Lower --offset or --length."
        )
    placed = _placed(manifest, spec, file, tokens.start)
    within = itertools.takewhile(lambda found: found.offset_tokens < tokens.stop, placed)
    return _checked(version, spec, file, list(within))


def documents_in_row(version: Folder, manifest: Manifest, spec: Spec, file: ExportedFile, row: int) -> list[Placed]:
    """List the documents of one of the file's rows."""
    if not format_class(file.format).marks_documents:
        raise BlendFileError(f"{file.name} is a stream of tokens, and has no rows. Give --offset and --length.")
    found, rows = [], 0
    for placed in _placed(manifest, spec, file):
        if placed.row > row:
            break
        if placed.row == row:
            found.append(placed)
        rows = placed.row + 1
    if not found:
        raise BlendFileError(f"--row {row}: {file.name} has {counted(rows, 'row')}, which count from 0.")
    return _checked(version, spec, file, found)

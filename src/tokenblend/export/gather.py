"""Has the workers read a source's selected documents again, as records. The origins say which parts of the input."""

import bisect
import contextlib
import functools
import heapq
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenblend import arrays
from tokenblend.documents.encode import cut_text
from tokenblend.documents.framing import split_tokens
from tokenblend.documents.kinds.kind import DroppedRecordError, Record
from tokenblend.documents.records import BadRecordError, parse_records, read_records, split_lines, value_at
from tokenblend.errors import DataError
from tokenblend.executors.dask_copies import once_confirmed
from tokenblend.export.merge import MergedSource
from tokenblend.export.record_columns import ColumnMaker, Columns, RecordRule, shape_of
from tokenblend.export.record_types import LOOKS_LIKE_DATE, type_of
from tokenblend.fs.checksums import all_present, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import batched
from tokenblend.hashing import key_of
from tokenblend.limits import LIMITS
from tokenblend.selection.chunk_maker import content_hash
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.selection.scores.scorers import Scorer
from tokenblend.selection.selected_scores import Selected, selected_scores
from tokenblend.sources.files import InputFile
from tokenblend.sources.read_loop import open_file, segments_of
from tokenblend.sources.record_lines import blocks_of
from tokenblend.sources.segments import OpenFile, Segment, TokenRows, read_ranges_of
from tokenblend.spec.scores import SCORES
from tokenblend.store.chunks import Tally
from tokenblend.store.gathered import GATHER_VERSION, INDEX, ROW, ROWS, Contents, Gathered, Piece, job_record_name
from tokenblend.store.options import Reading, Recipe, chat_key, chunk_key, text_key
from tokenblend.store.origins import ChunkOrigin, OriginBlock, read_block
from tokenblend.store.prefixes import Prefix
from tokenblend.store.records import read_record, write_record
from tokenblend.store.scores import Scores
from tokenblend.wording import legible

SPLITS = ("train", "valid")
_SCORED_AT_ONCE_JOBS = 32
_CHANGED = "no longer holds the records that were selected from it. Run again with --force."


class _Wanted(NamedTuple):
    """The documents that a chunk gives one split."""

    file_number: int
    file: InputFile
    origin: ChunkOrigin
    split: str
    lines: NDArray[np.uint32]
    prefix: str
    first_document: int
    """These two say where they are merged."""
    ids: NDArray[np.uint64]
    scores: Mapping[str, Scores] = {}
    """By the fields that ask for them."""

    @property
    def read_range(self) -> tuple[int, int]:
        return self.file_number, self.origin.start_bytes

    @property
    def address(self) -> tuple[int, int, int]:
        return *self.read_range, self.origin.first_line or 0


@dataclass(frozen=True)
class GatherJob:
    number: int
    wanted: list[_Wanted]
    """In input order. No other job has any of these read ranges, so each is read once for both splits."""
    folder: Folder
    footers: Folder
    reading: Reading
    recipe: Recipe
    rule: RecordRule
    force: bool


def scorers_in(source: MergedSource, rule: RecordRule) -> dict[str, Scorer]:
    """Give the scorers that `fields` names, by those fields."""
    scorers = {f"{SCORES}.{name}": scorer for name, scorer in source.tokenized.request.rules.scorers.items()}
    return {field: scorers[field] for field in rule.fields if field in scorers}


def gathered_key(source: MergedSource, rule: RecordRule) -> str:
    """The origins cover what the documents say. Other fields may change in a table without moving any chunk."""
    resolved = source.tokenized.resolved
    return key_of(
        [GATHER_VERSION, LIMITS.gathered_job_chunks, resolved.reading_key, source.tokenized.origins.name],
        [rule.layout, rule.joins_pairs, rule.fields, resolved.listing_key() if rule.fields else None],
        *(scorer.key for scorer in scorers_in(source, rule).values()),
    )


def gather_jobs(source: MergedSource, rule: RecordRule, folder: Folder, force: bool) -> Iterator[GatherJob]:
    resolved = source.tokenized.resolved
    shared = folder, resolved.store.memos("footers"), resolved.reading, resolved.recipe, rule, force
    in_order = heapq.merge(*(_wanted_by(source, split) for split in SPLITS), key=lambda wanted: wanted.address)
    numbers, held = itertools.count(), list[_Wanted]()
    for _, of_range in itertools.groupby(in_order, lambda wanted: wanted.read_range):
        held += of_range
        if len(held) >= LIMITS.gathered_job_chunks:
            yield GatherJob(next(numbers), held, *shared)
            held = []
    if held:
        yield GatherJob(next(numbers), held, *shared)


def with_scores(jobs: Iterable[GatherJob], scorers: Mapping[str, Scorer], fetcher: ChunkFetcher) -> Iterator[GatherJob]:
    """Give the jobs their documents' scores. `fetcher` is for the files of both listings."""
    for batch in batched(jobs, _SCORED_AT_ONCE_JOBS):
        chunks = [
            Selected(wanted.file_number, wanted.origin, wanted.lines, wanted.ids)
            for job in batch
            for wanted in job.wanted
        ]
        tables = iter(selected_scores(fetcher, list(scorers.values()), chunks))
        for job in batch:
            scored = [wanted._replace(scores=dict(zip(scorers, next(tables).T, strict=True))) for wanted in job.wanted]
            yield replace(job, wanted=scored)


def _wanted_by(source: MergedSource, split: str) -> Iterator[_Wanted]:
    resolved, origins = source.tokenized.resolved, source.tokenized.origins
    root, parts = resolved.store.root, source.record.train if split == "train" else source.record.valid
    files = [file for listing in (resolved.listing, resolved.valid_listing) if listing for file in listing.files]
    numbers = {(legible(file.name), file.shown): number for number, file in enumerate(files)}
    part, first_document = 0, 0
    for record in origins.blocks[split]:
        block = read_block(root, origins, record, OriginBlock)
        ends = np.cumsum([chunk.documents for chunk in block.chunks])
        for chunk, documents in zip(block.chunks, np.split(block.documents, ends[:-1]), strict=True):
            if first_document == parts[part].documents:
                part, first_document = part + 1, 0
            number, prefix = (
                numbers[chunk.file.name, chunk.file.url],
                (root / source.record.name).path(parts[part].name),
            )
            lines, ids = documents["line"].copy(), documents["id"].copy()
            yield _Wanted(number, files[number], chunk, split, lines, prefix, first_document, ids)
            first_document += chunk.documents


def run_gather_job(job: GatherJob) -> Gathered:
    """Write a piece for each split that the job has documents of, unless an earlier run has."""
    record_name = job_record_name(job.number)
    done = None if job.force else read_record(job.folder, record_name, Gathered)
    if done and all_present(job.folder, done.files):
        return done
    maker, writers = _RowMaker(job), {}
    with contextlib.ExitStack() as stack:
        for split in {wanted.split for wanted in job.wanted}:
            name = f"{split}-{job.number:05d}"
            rows, index = (stack.enter_context(job.folder.writing(name + suffix)) for suffix in (ROWS, INDEX))
            writers[split] = _PieceWriter(name, rows, index)
        with contextlib.closing(_read(job, maker)) as read:
            for split, rows_and_tokens in read:
                writers[split].add(rows_and_tokens)
        pieces = {split: [writers[split].finish()] if split in writers else [] for split in SPLITS}
    done = Gathered("", pieces, maker.contents(has_dates=any(writer.has_dates for writer in writers.values())))
    once_confirmed(functools.partial(write_record, job.folder, record_name, done))
    return done


def _read(job: GatherJob, maker: "_RowMaker") -> Generator[tuple[str, list[tuple[bytes, int]]], None, None]:
    fields = tuple(name for field in job.rule.fields for name in (field, field.split(".")[0]))
    for _, of_file in itertools.groupby(job.wanted, lambda wanted: wanted.file_number):
        all_wanted = list(of_file)
        with open_file(all_wanted[0].file, job.reading, fields, footers=job.footers) as opened:
            for _, of_range in itertools.groupby(all_wanted, lambda wanted: wanted.read_range):
                for segment, of_segment in _segments(replace(opened, trims_cells=False), list(of_range)):
                    yield from maker.rows_of(segment, of_segment)


def _segments(opened: OpenFile, all_wanted: list[_Wanted]) -> Iterator[tuple[Segment, list[_Wanted]]]:
    """Find the wanted segments of one read range, and read no further than the last."""
    ranges, start = read_ranges_of(opened.file, opened.layout), all_wanted[0].origin.start_bytes // LIMITS.chunk_bytes
    read_range = ranges[bisect.bisect_right(ranges, start, key=lambda candidate: candidate.start) - 1]
    with contextlib.closing(segments_of(opened, read_range)) as segments:
        for first_line, of_segment in itertools.groupby(all_wanted, lambda wanted: wanted.origin.first_line):
            # A reader that does not count lines has one segment in a range.
            found = next((segment for segment in segments if segment.first_line in (None, first_line)), None)
            if found is None:
                raise DataError(_CHANGED)
            yield found, list(of_segment)


class _RowMaker:
    """Makes the lines of a job's pieces, and notes what they hold."""

    def __init__(self, job: GatherJob) -> None:
        self._recipe, self._rule = job.recipe, job.rule
        self._options_keys = text_key(job.recipe), chat_key(job.recipe)
        self._column_maker = ColumnMaker(job.recipe, job.rule)
        self._open_prefix = functools.cache(Prefix)
        self._examples: dict[tuple[str, ...], Contents] = {}
        """A record of each combination of columns and types."""

    def rows_of(self, segment: Segment, all_wanted: list[_Wanted]) -> Iterator[tuple[str, list[tuple[bytes, int]]]]:
        """Yield a split's name with some of its lines, and the tokens that each stands for."""
        data = segment.load_bounded()
        assert not isinstance(data, TokenRows)
        content = content_hash(data)
        if all_wanted[0].origin.key not in (chunk_key(key, content) for key in self._options_keys):
            raise DataError(_CHANGED)
        fields_apart = _other_fields(segment) if self._rule.fields and segment.load_filter_fields else None
        documents = [(wanted, self._lengths(wanted)) for wanted in all_wanted]
        for lines_before, block in blocks_of(data):
            tally = Tally()
            records = read_records(block, self._recipe, tally)
            for wanted, lengths in documents:
                own = slice(*wanted.lines.searchsorted([lines_before, lines_before + tally.lines]))
                rows = []
                for number in range(own.start, own.stop):
                    line, tokens = int(wanted.lines[number]), int(lengths[number])
                    record = records.get(line - lines_before)
                    if record is None:
                        raise DataError(_CHANGED)
                    fields = self._fields(
                        segment, record if fields_apart is None else fields_apart.get(line), wanted, number
                    )
                    rows += self._rows(line, record, fields, tokens)
                yield wanted.split, rows

    def _lengths(self, wanted: _Wanted) -> NDArray[np.int64]:
        index, first = self._open_prefix(wanted.prefix).index, wanted.first_document
        return np.diff(index.document_offsets(first, first + len(wanted.lines)))

    def _fields(self, segment: Segment, record: Record | None, wanted: _Wanted, number: int) -> list[Any]:
        if record is None:
            raise DataError("has a row whose `fields` are no text or number, or are too large. Leave such fields out.")
        if segment.partition_fields:
            record = {**segment.partition_fields, **record}
        for field, scores in wanted.scores.items():
            record = record | {field: float(scores[number]) if np.isfinite(scores[number]) else None}
        values = [value_at(record, field) for field in self._rule.fields]
        return [None if value is msgspec.UNSET else value for value in values]

    def _rows(self, line: int, record: Record, fields: list[Any], tokens: int) -> list[tuple[bytes, int]]:
        try:
            columns = self._column_maker.columns(line, record)
        except (BadRecordError, DroppedRecordError):
            raise DataError(_CHANGED) from None
        signature = (*columns, *map(type_of, columns.values()), *map(type_of, fields))
        if signature not in self._examples:
            self._examples[signature] = Contents(
                shapes=[shape_of(columns)],
                columns={name: [type_of(value)] for name, value in columns.items()},
                fields={name: [type_of(value)] for name, value in zip(self._rule.fields, fields, strict=True)},
            )
        return [(_encode((own, fields)), length) for own, length in _sequences(columns, tokens, self._recipe)]

    def contents(self, has_dates: bool) -> Contents:
        return Contents.of_all(
            [Contents(has_dates=has_dates, notes=self._column_maker.notes), *self._examples.values()]
        )


_encode = msgspec.json.Encoder().encode


def _other_fields(segment: Segment) -> dict[int, Record]:
    """A table's reader delivers only the content, and other fields as it does for `where`."""
    return parse_records(split_lines(segment.filter_lines()), True, (), Tally())


def _sequences(columns: Columns, tokens: int, recipe: Recipe) -> list[tuple[Columns, int]]:
    """Give a record for each sequence of a merged document, with its length. A text is cut where its tokens are."""
    limit = recipe.max_document_tokens
    if not limit or tokens < limit or "text" not in columns or not recipe.has_plain_texts:
        return [(columns, tokens)] if tokens else []
    opening, ending = len(recipe.prefix_ids), recipe.suffix_ids
    own_tokens = tokens - opening - len(ending) - (recipe.eod_id not in (None, *ending[-1:]))
    if not split_tokens(recipe):
        return [({"text": cut_text(columns["text"], recipe, [own_tokens])[0]}, tokens)]
    _, starts, lengths = arrays.split(np.array([tokens]), limit)
    texts = cut_text(columns["text"], recipe, np.minimum(starts[1:] - opening, own_tokens - 1).tolist())
    return [({"text": text}, length) for text, length in zip(texts, lengths.tolist(), strict=True)]


class _PieceWriter:
    def __init__(self, name: str, rows: IO[bytes], index: IO[bytes]) -> None:
        self._name, self._rows, self._index = name, rows, index
        self.has_dates = False

    def add(self, rows_and_tokens: list[tuple[bytes, int]]) -> None:
        rows, index = [row for row, _ in rows_and_tokens], np.empty(len(rows_and_tokens), ROW)
        index["size_bytes"], index["tokens"] = list(map(len, rows)), [tokens for _, tokens in rows_and_tokens]
        index["start_bytes"] = self._rows.tell() + index["size_bytes"].cumsum() - index["size_bytes"]
        index["checksum"] = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8")
        joined = b"".join(rows)
        self.has_dates = self.has_dates or bool(LOOKS_LIKE_DATE.search(joined))
        self._rows.write(joined)
        self._index.write(index.tobytes())

    def finish(self) -> Piece:
        records = self._index.tell() // ROW.itemsize
        return Piece(self._name, records, sum_of_stream(self._rows), sum_of_stream(self._index))

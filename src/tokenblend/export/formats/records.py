"""Writes documents as records: TRL's standard columns or ModelOpt's, then `source`, `id` and the fields asked for.

A hidden dataset card gives `datasets` the types, and makes the folder a source (`sources/record_folders.py`).
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, Self

import msgspec
import numpy as np
import xxhash
import yaml
from numpy.typing import NDArray

from tokenblend.arrays import Integers, Table, bounds_of
from tokenblend.errors import DataError, redact
from tokenblend.export.batches import Export, Rows, Vocabulary, gather
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size
from tokenblend.export.formats.record_advice import modelopt_lines, trl_lines
from tokenblend.export.record_columns import BESIDE_MESSAGES, refuse_unlike_records
from tokenblend.export.record_types import JSON, LOOKS_LIKE_DATE, arrow_schema, arrow_table, card_feature, column_type
from tokenblend.export.sharding import ShardExtent, ShardRule
from tokenblend.fs.checksums import DamagedFile, FileSum, sum_of_bytes, sum_of_stream
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.sources.record_folders import CARD, CARD_KEY, Description
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import RecordsOutput
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.exports import Shard
from tokenblend.store.gathered import INDEX, ROW, ROWS, Contents, Gathered, Shape
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document
from tokenblend.store.tokenizers import Tokenizer

_SPLITS = {"train": "train", "valid": "validation"}
_MODELOPT_FILES = {"train": "training.jsonl", "valid": "validation.jsonl"}
_FOR_DATASETS = ".parquet/"
"""Hidden, so that no glob finds each record twice."""
_HELD_RECORDS = 1 << 19
_TABLE_BYTES = 8 << 20
_ID = re.compile("[0-9a-f]{16}")
_decode_gathered = msgspec.json.Decoder(tuple[dict[str, msgspec.Raw], list[msgspec.Raw]]).decode


@dataclass(frozen=True)
class Records(ExportFormat[RecordsOutput]):
    store: str = ""
    sources: Mapping[str, SourceRecord] = field(default_factory=dict)
    has_all_sources: bool = True
    """False where a weight of 0 leaves one out, as a stage or a variant may."""

    suffix = ".jsonl"
    columns = (LOSS_MASK,)
    marks_documents = True
    names_documents = True
    holds_tokens = False

    def for_blend(self, spec: Spec, store: Folder, tokenizer: Tokenizer, sources: list[SourceRecord]) -> Self:
        has_all_sources = sum(source.weight > 0 for source in sources) == len(list(spec.whole_tree.leaves()))
        by_name = {source.name: source for source in sources}
        return replace(self, store=store.url, sources=by_name, has_all_sources=has_all_sources)

    def _gathered(self, name: str) -> Gathered:
        gathered = self.sources[name].gathered
        assert gathered
        return gathered

    @cached_property
    def _contents(self) -> Contents:
        return Contents.of_all([self._gathered(name).contents for name in self.sources])

    @property
    def _fields(self) -> tuple[str, ...]:
        return self._gathered(next(iter(self.sources))).fields

    @property
    def _shape(self) -> Shape:
        return self._contents.shapes[0]

    @cached_property
    def _types(self) -> dict[str, str]:
        """Give each column's type, in the order of the files. A field makes way for a column that has its name."""
        found = self._contents
        names = [*self._shape.parts, *(name for name in BESIDE_MESSAGES if name in found.columns)]
        types = {name: column_type(found.columns[name]) for name in names} | {"source": "string", "id": "string"}
        for asked in self._fields:
            name = asked
            while name in types or (name != asked and name in self._fields):
                name = f"original_{name}"
            types[name] = column_type(found.fields[asked])
        return types

    @cached_property
    def _field_columns(self) -> tuple[str, ...]:
        return tuple(self._types)[len(self._types) - len(self._fields) :]

    @cached_property
    def _needs_parquet(self) -> bool:
        """Tell whether `datasets` would change values of the JSON Lines, and so is given a copy in Parquet.

        It rewrites dates. Beside a column of JSON, it also rounds floats and parses texts such as "42".
        """
        has_dates = self._contents.has_dates or LOOKS_LIKE_DATE.search(msgspec.json.encode(list(self.sources)))
        return self.options.format == "jsonl" and bool(has_dates or JSON in self._types.values())

    def check_options(self, vocabulary: Vocabulary) -> None:
        refuse_unlike_records(
            {name: self._gathered(name).contents.shapes for name in self.sources}, self.options.layout
        )
        for name in self._contents.empty_fields:
            if self.has_all_sources and name in self.options.fields:
                raise DataError(f"`records`: no selected record has a value for `{name}`. Correct it in `fields`.")

    def shard_rule(self, split: str) -> ShardRule:
        is_one_file = self.options.layout == "modelopt"
        return ShardRule(2**62 if is_one_file else LIMITS.records_shard_tokens, splits_documents=False)

    def key_parts(self, vocabulary: Vocabulary, sources: dict[str, list[str]]) -> object:
        return [[(name, self._gathered(name).content_key) for name in names] for names in sources.values()]

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        once = sum(piece.rows.size_bytes for piece in self._gathered(source.name).pieces["train"])
        size_bytes = once * source.supplied_tokens / source.counts.tokens
        return Size(size_bytes / 2, size_bytes) if self.options.format == "jsonl" else Size(0, size_bytes / 3)

    def _file_name(self, split: str, number: str) -> str:
        if self.options.layout == "modelopt":
            return _MODELOPT_FILES[split]
        return f"{_SPLITS[split]}-{number}.{self.options.format}"

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        name = self._file_name(export.split, f"{extent.number:05d}")
        names = [name, _parquet_beside(name)] if self._needs_parquet else [name]
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context(export.folder.writing(name)) for name in names}
            self._write_files(files, self._lines(export, rows))
            sums = {name: sum_of_stream(file) for name, file in files.items()}
        if (export.split, extent.number) == ("train", 0):
            sums |= self._write_card(export.folder)
        return Shard(name, export.split, extent.tokens, sums.pop(name), sums)

    def _write_files(self, files: Mapping[str, IO[bytes]], blocks: Iterable[bytes]) -> None:
        with contextlib.ExitStack() as stack:
            writers = [
                file.write if name.endswith(".jsonl") else stack.enter_context(_parquet_writer(file, self._types))
                for name, file in files.items()
            ]
            for lines in blocks:
                for write in writers:
                    write(lines)

    def _lines(self, export: Export, rows: Iterable[Rows]) -> Iterator[bytes]:
        """Yield the JSON Lines of a shard, in blocks."""
        # TRL unpacks `chat_template_kwargs` without looking for a null.
        blank: dict[str, Any] = {name: {} if name == "chat_template_kwargs" else None for name in self._types}
        reader = _GatheredReader(Folder(self.store), [self._gathered(own.name) for own in export.sources], export.split)
        encoder = msgspec.json.Encoder()
        for documents in _documents_of(export, rows):
            for own, stored, all_tokens in reader.read(documents):
                records: list[dict[str, Any]] = []
                for (source, _, tokens, id), row, whole_tokens in zip(own.tolist(), stored, all_tokens, strict=True):
                    columns, fields = _decode_gathered(row)
                    record = blank | columns | {"source": export.sources[source].name, "id": f"{id:016x}"}
                    record.update(zip(self._field_columns, fields, strict=True))
                    if tokens < whole_tokens:  # a long last text is cut at its source's share
                        text = msgspec.json.decode(columns["text"])
                        record["text"] = text[: -(-len(text) * tokens // whole_tokens)]
                    records.append(record)
                yield encoder.encode_lines(records)

    @property
    def _globs(self) -> dict[str, str]:
        """Give the files of each split, by the name that `datasets` has for it."""
        splits = ["train", "valid"] if any(source.valid for source in self.sources.values()) else ["train"]
        return {_SPLITS[split]: self._file_name(split, "*") for split in splits}

    @property
    def _globs_for_datasets(self) -> dict[str, str]:
        return {split: _parquet_beside(glob) if self._needs_parquet else glob for split, glob in self._globs.items()}

    def _write_card(self, folder: Folder) -> dict[str, FileSum]:
        parts = (part for source in self.sources.values() for part in source.train + source.valid)
        has_split_texts = any(part.sequences > part.documents for part in parts)
        description = Description(self._shape.parts, not has_split_texts, fields=self._field_columns, **self._globs)
        data_files = [{"split": split, "path": glob} for split, glob in self._globs_for_datasets.items()]
        header = {
            # `datasets` keys its cache by the card alone, and would serve another export's rows.
            "configs": [{"config_name": "default", "description": folder.url[-32:], "data_files": data_files}],
            "dataset_info": {"features": [{"name": name, **card_feature(type)} for name, type in self._types.items()]},
            CARD_KEY: msgspec.to_builtins(description),
        }
        card = yaml.safe_dump(header, sort_keys=False).encode()
        folder.write(CARD, card)
        return {CARD: sum_of_bytes(card)}

    @classmethod
    def file_pattern(cls) -> str:
        shard = r"((train|validation)-\d+|training|validation)\.(jsonl|parquet)"
        return f"({re.escape(_FOR_DATASETS)})?{shard}|{re.escape(CARD)}"

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        if not re.fullmatch(cls.file_pattern(), name.rpartition("/")[2]):
            return False
        try:
            first = next(read_records(name, file))
            return "input_ids" not in first and "source" in first and bool(_ID.fullmatch(first["id"]))
        except (ValueError, OSError, TypeError, KeyError, StopIteration):
            return False

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        return 0, iter(())

    def trainer_arguments(self, export: PublishedExport) -> str:
        known = replace(self, sources={source.name: source for source in export.sources})
        if self.options.layout == "modelopt":
            return modelopt_lines(export, known._shape)
        return trl_lines(export, known._shape, known._types, known._globs_for_datasets)


def read_records(name: str, file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Read a file of the export."""
    if name.endswith(".jsonl"):
        yield from map(msgspec.json.decode, file)
        return
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(file).iter_batches(64):
        yield from batch.to_pylist()


def count_records(name: str, file: IO[bytes]) -> int:
    file.seek(0)
    if name.endswith(".jsonl"):
        return sum(block.count(b"\n") for block in iter(lambda: file.read(_TABLE_BYTES), b""))
    import pyarrow.parquet as pq

    return int(pq.read_metadata(file).num_rows)


def _parquet_beside(name: str) -> str:
    return f"{_FOR_DATASETS}{name.removesuffix('.jsonl')}.parquet"


@contextlib.contextmanager
def _parquet_writer(file: IO[bytes], types: Mapping[str, str]) -> Iterator[Callable[[bytes], object]]:
    import pyarrow.parquet as pq

    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(file, arrow_schema(types), **options) as writer:
        yield lambda lines: writer.write_table(arrow_table(msgspec.json.Decoder().decode_lines(lines), types))


_DOCUMENT = np.dtype([("source", "<i8"), ("number", "<i8"), ("tokens", "<i8"), ("id", "<u8")])


def _documents_of(export: Export, rows: Iterable[Rows]) -> Iterator[Table]:
    """List many documents at a time, without their tokens. Those of one batch lie too far apart to be read together."""
    held: list[Table] = []
    for batch, _ in rows:
        columns = batch.sources, batch.numbers, batch.lengths, batch.document_ids
        held.append(np.rec.fromarrays(columns, _DOCUMENT))
        if sum(map(len, held)) >= _HELD_RECORDS:
            yield np.concatenate(held)
            held = []
    if held:
        yield np.concatenate(held)


def _runs(sizes: Integers, most_bytes: int) -> Iterator[slice]:
    """Group consecutive records by their sizes."""
    starts = np.flatnonzero(np.diff(bounds_of(sizes)[:-1] // most_bytes, prepend=-1))
    return itertools.starmap(slice, itertools.pairwise([*starts.tolist(), len(sizes)]))


class _GatheredReader:
    """Reads any of the gathered records of one split's sources."""

    def __init__(self, store: Folder, sources: Sequence[Gathered], split: str) -> None:
        pieces = [(store / source.name, piece) for source in sources for piece in source.pieces[split]]
        self._paths = [folder.path(piece.name) for folder, piece in pieces]
        self._sizes_bytes = np.array([piece.rows.size_bytes for _, piece in pieces])
        self._piece_starts = bounds_of(np.array([piece.records for _, piece in pieces]))
        self._source_starts = self._piece_starts[bounds_of(np.array([len(own.pieces[split]) for own in sources]))]

    def read(self, documents: Table) -> Iterator[tuple[Table, list[memoryview], list[int]]]:
        """Yield some of the documents at a time, with their checked rows and the tokens that those stand for."""
        numbers = self._source_starts[documents["source"]] + documents["number"]
        files = self._piece_starts.searchsorted(numbers, "right") - 1
        within, indexes = numbers - self._piece_starts[files], [path + INDEX for path in self._paths]
        index = gather(indexes, ROW, files, within, np.ones_like(files))
        starts, sizes = index["start_bytes"], index["size_bytes"]
        self._check(files, (starts >= 0) & (sizes > 0) & (sizes <= self._sizes_bytes[files] - starts))
        for run in _runs(sizes, LIMITS.span_bytes):
            data = gather([path + ROWS for path in self._paths], "u1", files[run], starts[run], sizes[run]).data
            bounds = bounds_of(sizes[run])
            for own in _runs(sizes[run], _TABLE_BYTES):
                rows = [data[start:end] for start, end in itertools.pairwise(bounds[own.start : own.stop + 1].tolist())]
                checksums = np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8")
                self._check(files[run][own], checksums == index["checksum"][run][own])
                yield documents[run][own], rows, index["tokens"][run][own].tolist()

    def _check(self, files: Integers, is_sound: NDArray[np.bool_]) -> None:
        if not is_sound.all():
            raise DamagedFile(f"{redact(self._paths[files[is_sound.argmin()]])}{ROWS} or its index is damaged.")


FORMAT = Records

"""A worker's part of an export: writing a few consecutive shards, and committing each. Its imports are kept light."""

from collections import Counter, deque
from dataclasses import dataclass, replace

from tokenblend.formats.interleave import Span
from tokenblend.formats.sharding import ShardPlace
from tokenblend.formats.stream import ShardReader, Stream
from tokenblend.fs.checksums import first_damaged
from tokenblend.fs.folder import Folder
from tokenblend.store.exports import ExportCounts, FinishedShard
from tokenblend.store.layout import finished_shard_name
from tokenblend.store.records import read_record, write_record


@dataclass(frozen=True)
class ShardJob:
    stream: Stream
    stream_number: int
    places: list[ShardPlace]
    spans: list[tuple[range, Span]]


def read_if_whole(folder: Folder, record_name: str) -> FinishedShard | None:
    record = read_record(folder, record_name, FinishedShard)
    return record if record and record.shard and not first_damaged(folder, record.shard.files) else None


def write_shards(job: ShardJob) -> list[FinishedShard]:
    reader = ShardReader(job.stream, job.spans, job.places)
    return [_write_shard(job, reader, place) for place in job.places]


def _write_shard(job: ShardJob, reader: ShardReader, place: ShardPlace) -> FinishedShard:
    format, options, export = job.stream.format, job.stream.options, replace(job.stream.export, counts=Counter())
    counts = [ExportCounts() for _ in export.sources]
    batches = reader.batches(place, counts)
    if not place.tokens:
        deque(batches, maxlen=0)
        return FinishedShard(job.stream_number, place.number, None, counts, {})
    shard = format.write(export, options, place, format.layout(export, options, place, batches))
    finished = FinishedShard(job.stream_number, place.number, shard, counts, dict(export.counts))
    write_record(export.folder, finished_shard_name(job.stream_number, place.number), finished)
    return finished

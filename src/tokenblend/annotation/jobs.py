"""What the workers do: hash contexts, and fill the cache from another cache or from the teacher."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.annotation.contexts import read_contexts
from tokenblend.arrays import Fragments, Table
from tokenblend.export.batches import MergedPart
from tokenblend.fs.checksums import DamagedFile
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.predict import predict
from tokenblend.store.predictions import CacheFile, FileWriter, Predictions, context_hash, decompress, read_context


def hash_contexts(parts: list[MergedPart], fragments: Fragments) -> NDArray[np.bytes_]:
    return np.frombuffer(b"".join(map(context_hash, read_contexts(parts, fragments))), "S16")


@dataclass(frozen=True)
class ReuseJob:
    source: Folder
    source_top_k: int
    source_files: dict[int, str]
    places: Table
    """Where the contexts are in those files."""
    cache: Folder
    top_k: int


def reuse(job: ReuseJob) -> list[CacheFile]:
    """Take contexts over from another cache, cut to `top_k`. A damaged one is left for the teacher."""

    def read(place: tuple[int, int, int, int]) -> bytes | None:
        try:
            return read_context(job.source, job.source_files[place[0]], *place[1:])
        except DamagedFile:
            return None

    writer = FileWriter(job.cache)
    contexts = job.source.each(read, job.places[["file", "offset_bytes", "size_bytes", "checksum"]].tolist())
    rows = job.places[["hash", "tokens", "loss", "kept_mass"]].tolist()
    for data, (hash, tokens, loss, kept_mass) in zip(contexts, rows, strict=True):
        if data and job.source_top_k == job.top_k:  # the same bytes, so that the exports are the same too
            writer.add_compressed(hash, data, tokens, loss, kept_mass)
        elif data:
            ids, logprobs, true_logprobs = decompress([(data, tokens)], job.source_top_k)
            writer.add(hash, Predictions(ids[:, : job.top_k], logprobs[:, : job.top_k], true_logprobs))
    return [writer.publish()] if writer.size_bytes else []


@dataclass(frozen=True)
class TeacherJob:
    model: PinnedModel
    top_k: int
    cache: Folder
    parts: list[MergedPart]
    fragments: Fragments


class Computed(NamedTuple):
    files: list[CacheFile]
    seconds: float


def compute(job: TeacherJob) -> Computed:
    """Publish the predictions as they come, so that a kill loses few of them and an error none."""
    started = published = time.monotonic()
    contexts, writer, files = read_contexts(job.parts, job.fragments), FileWriter(job.cache), []
    try:
        for batch in predict(job.model, contexts, job.top_k):
            for number, predictions in batch:
                writer.add(context_hash(contexts[number]), predictions)
            is_due = time.monotonic() - published > LIMITS.unpublished_predictions_seconds
            if is_due or writer.size_bytes > LIMITS.predictions_file_bytes:
                files.append(writer.publish())
                published = time.monotonic()
    finally:
        if writer.size_bytes:
            files.append(writer.publish())
    return Computed(files, time.monotonic() - started)

"""What the workers do: hash contexts, and have the teacher read those that its cache lacks."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.annotation.contexts import read_contexts
from tokenblend.arrays import Fragments
from tokenblend.export.batches import MergedPart
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import PinnedModel
from tokenblend.models.predict import predict
from tokenblend.store.predictions import CacheFile, FileWriter, context_hash


def hash_contexts(parts: list[MergedPart], fragments: Fragments) -> NDArray[np.bytes_]:
    return np.frombuffer(b"".join(map(context_hash, read_contexts(parts, fragments))), "S16")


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

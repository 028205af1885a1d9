"""Matches contexts with the teacher's cache, has the rest computed, and writes the table.

Contexts are matched by sorting them on disk, so the driver's memory does not grow with their number.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.annotation.contexts import Contexts, runs_of
from tokenblend.annotation.jobs import ReuseJob, TeacherJob, compute, hash_contexts, reuse
from tokenblend.arrays import Fragments, Table, bounds_of
from tokenblend.errors import Damaged, redact
from tokenblend.fs.checksums import all_present
from tokenblend.fs.folder import Folder
from tokenblend.fs.sorting import DiskSort
from tokenblend.limits import LIMITS
from tokenblend.models.pinned import PinnedModel
from tokenblend.run.context import Context
from tokenblend.spec.models import MOST_TOP_K
from tokenblend.store.annotations import TABLE_ROW, Annotated, annotated_name, write_annotated
from tokenblend.store.cache_index import CacheIndex
from tokenblend.store.layout import MANIFEST
from tokenblend.store.predictions import CACHES, CacheFile, cache_name
from tokenblend.store.records import read_record

_HASHED = np.dtype([("hash", "S16"), ("sequence", "<i8"), ("start", "<u4"), ("tokens", "<u4")])
_MOST_JOB_TOKENS = 4 << 20
_BY_LENGTH_TOKENS = 32 << 20
"""Neighbours of so many tokens are shared out by length, so that a job's batches need hardly any padding."""


class Share(NamedTuple):
    """One rank's part of the contexts. It goes by their hashes, so equal contexts fall to the same rank."""

    rank: int = 0
    world_size: int = 1


class Missing(NamedTuple):
    rows: DiskSort
    """Each distinct context once, by sequence."""
    tokens: int


@dataclass(frozen=True)
class OtherCache:
    index: CacheIndex
    top_k: int


@dataclass(frozen=True)
class CachedTeacher:
    """A teacher and its cache. All but `find` need the turn of `context.teacher_work`."""

    context: Context
    model: PinnedModel
    top_k: int

    @property
    def cache(self) -> str:
        return cache_name(self.model.key, self.top_k)

    @property
    def index(self) -> CacheIndex:
        return self.context.teacher_work.index(self.context.store.root / self.cache)

    def find(self, contexts: Contexts) -> Annotated | None:
        """Find the table of these contexts, if all that it leads to is there."""
        folder = self.context.store.root / annotated_name(self.cache, contexts.key)
        found = read_record(folder, MANIFEST, Annotated)
        is_whole = found and all_present(folder, {found.table: found.table_sum}) and self.index.has(found.files)
        return found if is_whole else None

    def hashed(self, contexts: Contexts) -> DiskSort:
        jobs = (
            Fragments(*(values[run] for values in block))
            for block in contexts.blocks()
            for run in runs_of(block.lengths, LIMITS.piece_tokens)
        )
        hashed = DiskSort(_HASHED, "hash")
        for fragments, hashes in self.context.workers.run(functools.partial(hash_contexts, contexts.parts), jobs):
            rows = np.empty(len(hashes), _HASHED)
            rows["hash"], rows["sequence"], rows["start"], rows["tokens"] = hashes, *fragments
            hashed.add(rows)
        return hashed

    def other_caches(self) -> list[OtherCache]:
        """Find what else holds its predictions: the copy that is being made again, and caches of a higher `top_k`."""
        context, root = self.context, self.context.store.root
        manifests = [manifest for _, manifest in context.locked.versions.values()] if context.locked else []
        folders = [(Folder(manifest.store) / self.cache, self.top_k) for manifest in manifests if manifest.is_copy]
        stored = {f"{CACHES}/{file.name.partition('/')[0]}" for file in (root / CACHES).files()}
        if stored - {self.cache}:
            names = {top_k: cache_name(self.model.key, top_k) for top_k in range(self.top_k + 1, MOST_TOP_K + 1)}
            folders += [(root / name, top_k) for top_k, name in names.items() if name in stored]
        return [OtherCache(context.teacher_work.index(folder), top_k) for folder, top_k in folders]

    def missing(self, hashed: DiskSort, share: Share, others: Sequence[OtherCache] = ()) -> Missing:
        """List the contexts that neither the cache nor one of `others` has."""
        missing, tokens = DiskSort(_HASHED, "sequence"), 0
        for rows in self._absent(hashed, share, [self.index, *(other.index for other in others)]):
            missing.add(rows)
            tokens += int(rows["tokens"].sum())
        return Missing(missing, tokens)

    def _absent(self, hashed: DiskSort, share: Share, indexes: list[CacheIndex]) -> Iterator[Table]:
        """Yield the share's distinct contexts that are in none of the indexes, by hash. No block is empty."""
        for index in indexes:
            index.refresh()
        for rows in hashed:
            self.context.raise_if_stopped()
            distinct = rows[_begins_hash(rows)]
            hashes = np.ascontiguousarray(distinct["hash"])
            is_wanted = hashes.view("<u8")[1::2] % share.world_size == share.rank
            for index in indexes:
                is_wanted &= index.find(hashes)["tokens"] == 0
            if is_wanted.any():
                yield distinct[is_wanted]

    def reuse(self, hashed: DiskSort, share: Share, other: OtherCache) -> bool:
        """Add to the cache what it lacks and the other has. Tells whether that was anything."""
        other.index.refresh()

        def jobs() -> Iterator[ReuseJob]:
            for rows in self._absent(hashed, share, [self.index]):
                places = other.index.find(rows["hash"])
                places = np.sort(places[places["tokens"] > 0], order=["file", "offset_bytes"])
                for run in runs_of(places["size_bytes"], LIMITS.predictions_file_bytes):
                    names = {file: other.index.files[file].name for file in np.unique(places["file"][run]).tolist()}
                    yield ReuseJob(other.index.cache, other.top_k, names, places[run], self.index.cache, self.top_k)

        files = [file for _, written in self.context.workers.run(reuse, jobs()) for file in written]
        self._add(files)
        return bool(files)

    def _add(self, files: list[CacheFile]) -> None:
        self.index.add(files)  # not by a listing, which on NFS may not show other machines' files yet
        self.context.checked.update(f"{self.cache}/{file.name}" for file in files)

    def compute(self, contexts: Contexts, missing: Missing) -> Iterator[int]:
        """Add the missing contexts to the cache. Yields the tokens of each job as it ends."""
        if not missing.tokens:
            return
        context, work, cache = self.context, self.context.teacher_work, self.index.cache
        workers, files = context.workers_for(self.model), []

        def job_tokens() -> int:
            """Jobs are short, so that progress shows, and no worker waits long for the last."""
            tokens = min(work.tokens_per_second * LIMITS.teacher_job_seconds, missing.tokens / workers.count)
            return min(max(int(tokens), LIMITS.least_teacher_job_tokens), _MOST_JOB_TOKENS)

        def jobs() -> Iterator[TeacherJob]:
            for rows in (block[run] for block in missing.rows for run in runs_of(block["tokens"], _BY_LENGTH_TOKENS)):
                rows = rows[np.argsort(rows["tokens"], kind="stable")[::-1]]
                bounds, first = bounds_of(rows["tokens"]), 0
                while first < len(rows):
                    stop = int(bounds.searchsorted(bounds[first] + job_tokens()))
                    fields = (rows[name][first:stop].astype(np.int64) for name in ("sequence", "start", "tokens"))
                    yield TeacherJob(self.model, self.top_k, cache, contexts.parts, Fragments(*fields))
                    first = stop

        for job, computed in workers.run(compute, jobs()):
            tokens = int(job.fragments.lengths.sum())
            work.tokens_per_second = tokens / computed.seconds
            files += computed.files
            yield tokens
        self._add(files)

    def write_table(self, contexts: Contexts, hashed: DiskSort) -> Annotated:
        index, table = self.index, DiskSort(TABLE_ROW, "sequence")
        is_used, loss_sum, kept_mass_sum = np.zeros(len(index.files), bool), 0.0, 0.0
        for rows in hashed:
            self.context.raise_if_stopped()
            begins = _begins_hash(rows)
            places = index.find(rows["hash"][begins])[np.cumsum(begins) - 1]
            if not places["tokens"].all():
                raise Damaged(f"{redact(index.cache.url)} lacks predictions that were just computed. Run again.")
            own = np.empty(len(rows), TABLE_ROW)
            for name in TABLE_ROW.names or ():
                own[name] = rows[name] if name in ("sequence", "start") else places[name]
            table.add(own)
            is_used[places["file"]] = True
            loss_sum += float(places["loss"].sum(dtype=np.float64))
            kept_mass_sum += float(places["kept_mass"].sum(dtype=np.float64))
        numbers = np.cumsum(is_used) - 1

        def renumbered() -> Iterator[Table]:
            for rows in table:
                rows["file"] = numbers[rows["file"]]
                yield rows

        annotated = Annotated(
            name=annotated_name(self.cache, contexts.key),
            cache=self.cache,
            top_k=self.top_k,
            sequences=sum(part.documents for part in contexts.parts),
            loss_sum=loss_sum,
            kept_mass_sum=kept_mass_sum,
            files=[index.files[number] for number in np.flatnonzero(is_used).tolist()],
        )
        return write_annotated(self.context.store.root, annotated, renumbered())


def _begins_hash(rows: Table) -> NDArray[np.bool_]:
    """Mark the first of each hash, in rows that are sorted by it."""
    return np.append(True, rows["hash"][1:] != rows["hash"][:-1])

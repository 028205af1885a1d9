"""Warming the store with one rank's share of the chunks, for clusters that allow no server."""

import itertools
import logging
import os

import numpy as np

from tokenblend.errors import BlendFileError, TokenblendError, explaining
from tokenblend.fs.leases import reserve
from tokenblend.fs.spill import batched
from tokenblend.limits import LIMITS
from tokenblend.run.context import Context
from tokenblend.selection.candidates import Candidates
from tokenblend.selection.choosing import SourceRequest, make_order
from tokenblend.selection.costly import apply_costly
from tokenblend.selection.estimate import estimate_once
from tokenblend.selection.fetch import EVERY_CHUNK, FetchedChunk, Wanted
from tokenblend.selection.score_survey import kept_share
from tokenblend.selection.take import read_indexes
from tokenblend.selection.walk import SampleOrder
from tokenblend.sources.files import Listing
from tokenblend.steps.resolve import Resolve
from tokenblend.store.layout import entry_name, reservation_name
from tokenblend.store.records import unpacked
from tokenblend.tools.remaining import needed_fraction, sampled_fraction

_MARGIN = 1.1
_LEAST_FILES_A_RANK = 4
_SCORED_AT_ONCE_CHUNKS = 256
_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),  # torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Take rank and world size from the arguments, else from the launcher. A Slurm job array multiplies the world."""
    if rank is None and world_size is None:
        rank, world_size = _from_environment()
    if rank is None or world_size is None:
        raise BlendFileError(
            "Give both --rank and --world-size, or start this under srun, mpirun, torchrun or a job array."
        )
    if not 0 <= rank < world_size:
        raise BlendFileError(f"--rank is {rank}; with --world-size {world_size} it must be from 0 to {world_size - 1}.")
    return rank, world_size


def _from_environment() -> tuple[int | None, int | None]:
    def number(name: str, default: int = 0) -> int:
        value = os.environ.get(name, str(default))
        if not value.isdecimal():
            raise BlendFileError(f"${name} is {value!r}, which is no number. Give --rank and --world-size.")
        return int(value)

    launcher = next((pair for pair in _LAUNCHERS if all(name in os.environ for name in pair)), None)
    rank, size = (number(launcher[0]), number(launcher[1])) if launcher else (0, 1)
    if "SLURM_ARRAY_TASK_COUNT" not in os.environ:
        return (rank, size) if launcher else (None, None)
    first, count = number("SLURM_ARRAY_TASK_MIN"), number("SLURM_ARRAY_TASK_COUNT")
    step = max(number("SLURM_ARRAY_TASK_STEP", 1), 1)
    last = first + (count - 1) * step
    if number("SLURM_ARRAY_TASK_MAX", last) != last:
        raise BlendFileError("This job array has gaps, so its tasks cannot be numbered. Give --rank and --world-size.")
    return (number("SLURM_ARRAY_TASK_ID") - first) // step * size + rank, count * size


def warm(context: Context, rank: int, world_size: int) -> dict[str, TokenblendError]:
    """Tokenize and score this rank's share of each wanted source. Gives the errors of those that failed."""
    errors = {}
    with context.opened():
        blend = Resolve(context).run()
        for name in context.wanted:
            try:
                with explaining(), context.progress[name].noting_failure():
                    _warm_source(context, blend.request(name), rank, world_size)
            except TokenblendError as error:
                logging.getLogger(__name__).debug("%s", error.trace)
                errors[name] = error
    return errors


def _is_shared_by_file(listing: Listing, world_size: int) -> bool:
    """Tell whether whole files make even shares. To count read ranges, each rank would ask the Hub for each file."""
    most_bytes = listing.size_bytes / (_LEAST_FILES_A_RANK * world_size)
    return all(file.on_hub and file.size_bytes <= most_bytes for file in listing.files)


def _warm_source(context: Context, request: SourceRequest, rank: int, world_size: int) -> None:
    """Fetch every n-th read range, or file. All ranks list the same ones in the same order."""
    resolved, name = request.resolved, request.resolved.source.name
    # No blend uses these chunks until `run` has published one, so tell `gc` to wait for it.
    entry = entry_name("tokenized", resolved.source.label, resolved.tokenizer_label, request.cap, request.unit, "")
    reserve(context.store.leases, reservation_name(resolved.chunks, entry), LIMITS.reserved_chunks_seconds)
    kept_share(context, request)  # how far to read depends on it
    memo = resolved.load_memo()
    turns = itertools.count(list(context.spec.sources).index(name))  # or every one-file source would go to rank 0

    def is_mine() -> bool:
        return next(turns) % world_size == rank

    context.progress[name].restart()
    with memo.saved_afterwards():
        for listing, fraction in (
            (resolved.listing, needed_fraction(request, estimate_once) * _MARGIN),
            (resolved.valid_listing, 1.0),
        ):
            if listing:
                order = make_order(context, request, listing, memo, force=False)
                catalog, takes = order.fetcher.catalog, is_mine
                if _is_shared_by_file(listing, world_size):
                    by_size = sorted(listing.files, key=lambda file: -file.size_bytes)
                    catalog.passed_over, takes = {file.url for file in by_size if not is_mine()}, lambda: True
                everything = (Wanted(*found, EVERY_CHUNK) for found in catalog.all_ranges() if takes())
                chunks = order.fetcher.share((), everything if fraction >= 1 else order.wanted_before(fraction, takes))
                for batch in batched(chunks, _SCORED_AT_ONCE_CHUNKS):
                    if request.score_filters and listing is resolved.listing:
                        _score(request, order, batch)
    context.progress[name].stage = "complete"


def _score(request: SourceRequest, order: SampleOrder, chunks: list[FetchedChunk]) -> None:
    """Score those of the chunks' documents that the run is expected to reach."""
    chunks = [chunk for chunk in chunks if chunk.summary.free_documents]
    horizon, due = sampled_fraction(request, estimate_once), []
    for chunk, index in zip(chunks, read_indexes(order.fetcher, (chunk.memo.key for chunk in chunks)), strict=True):
        is_free = ~unpacked(chunk.summary.left_out, chunk.summary.documents)
        due.append((chunk.address, index, np.flatnonzero(is_free & order.lie_before(horizon, chunk.address, index))))
    candidates = Candidates.of(order.fetcher, due)
    apply_costly(request.score_filters, candidates, np.ones(len(candidates), bool))

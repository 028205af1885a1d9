"""Works out which tokens megatron-core's GPT dataset serves as each training sample.

Sample i of a blend comes from the prefix with the largest `weight x max(i, 1) - samples taken`, the first on a tie.
A prefix repeats its documents for as many epochs as the run needs, shuffles them, cuts them into samples that overlap
by one token, and shuffles those. Ties depend on rounding, so the arithmetic is done in Megatron's order, in float64.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenblend.arrays import Fragments, Integers, bounds_of, joined_ranges
from tokenblend.errors import BlendFileError
from tokenblend.limits import LIMITS
from tokenblend.store.prefixes import Index

DEFAULT_SEED = 1234

DEFAULT_SURPLUS = 0.005

_LAST_EPOCH_SHARE = 0.8
"""A last epoch of which less than this is needed is shuffled apart from the others."""

_LANE_CELLS = 1 << 14


Floats = NDArray[np.float64]


@dataclass(frozen=True)
class MegatronRun:
    """The trainer's arguments that decide the order."""

    seq_length: int
    train_samples: int
    seed: int = DEFAULT_SEED
    split: str | None = None
    """None stands for --per-split-data-args-path."""
    surplus: float = DEFAULT_SURPLUS


class Excerpt(NamedTuple):
    """The tokens of a document from `start` up to `stop`."""

    document: int
    start: int
    stop: int


class Sample(NamedTuple):
    prefix: int
    excerpts: list[Excerpt]
    """They hold `seq_length` + 1 tokens: the inputs, and the last label."""


class Pieces(NamedTuple):
    """What some samples of a prefix hold of its documents, in their order."""

    fragments: Fragments
    document_lengths: Integers
    """Of each fragment's whole document."""
    counts: Integers
    """How many fragments each sample has."""


def _normalized(values: Sequence[float] | Floats) -> Floats:
    return np.asarray(values, np.float64) / np.sum(values, dtype=np.float64)


def training_share(split: str | None) -> float:
    """Give the share of each prefix's documents, from its start, that --split trains on."""
    if split is None:
        return 1.0
    shares = re.split(r"\s*[,/]\s*", split.strip())
    are_numbers = all(re.fullmatch(r"\d+\.?\d*|\.\d+", share) for share in shares)
    if len(shares) > 3 or not are_numbers or not float(shares[0]):
        raise BlendFileError(f"--split {split}: expected up to three shares, the first above 0, such as 99,1,0.")
    return float(_normalized([float(share) for share in shares])[0])


def _advance(weights: Floats, taken: Floats, firsts: NDArray[np.int64], steps: int) -> Floats:
    """Play `steps` samples in many lanes at once. Lane j starts at sample `firsts[j]`, which is 1 or more."""
    taken, weights = taken.copy(), np.tile(weights, (len(taken), 1))
    times = np.repeat(firsts.astype(np.float64), taken.shape[1]).reshape(taken.shape)
    owed, cells, row_starts = np.empty_like(taken), taken.reshape(-1), np.arange(len(taken)) * taken.shape[1]
    for _ in range(steps):
        np.multiply(weights, times, out=owed)
        owed -= taken
        cells[row_starts + owed.argmax(axis=1)] += 1
        times += 1
    return taken


def _taken_before(weights: Floats, sample: int) -> Floats:
    """Count the samples that each prefix has given before this one.

    Each choice depends on all before it, but a slightly wrong count soon corrects itself. So the samples are cut into
    lanes that start from guesses and are played together. A lane is played again until it starts with the counts that
    the lane before it ended with, which makes the result exact.
    """
    if len(weights) == 1 or sample == 0:
        return np.full(len(weights), float(sample))
    lanes = max(1, min(_LANE_CELLS // len(weights), math.isqrt(sample) // 4))
    steps, left = divmod(sample - 1, lanes)
    firsts, warm_up = 1 + steps * np.arange(lanes), steps // 8
    guesses = np.floor(np.outer(firsts[1:] - warm_up, weights))
    guesses[:, weights.argmax()] += firsts[1:] - warm_up - guesses.sum(axis=1)  # the heaviest recovers soonest
    after_first = np.arange(len(weights)) == weights.argmax()
    starts = np.vstack([after_first, _advance(weights, guesses, firsts[1:] - warm_up, warm_up)])
    ends = _advance(weights, starts, firsts, steps)
    while (starts[1:] != ends[:-1]).any():
        wrong = np.flatnonzero((starts[1:] != ends[:-1]).any(axis=1)) + 1
        starts[wrong] = ends[wrong - 1]
        ends[wrong] = _advance(weights, starts[wrong], firsts[wrong], steps)
    return _advance(weights, ends[-1:], firsts[-1:] + steps, left)[0]


def _shares(weights: Sequence[float]) -> Floats:
    return _normalized(_normalized(weights))  # once by the builder, and once more by the blend


def samples_taken(weights: Sequence[float], run: MegatronRun) -> Integers:
    """Give the number of samples that the whole run takes from each prefix."""
    return _taken_before(_shares(weights), run.train_samples).astype(np.int64)


def blend_order(weights: Sequence[float], samples: range) -> Iterator[tuple[int, int]]:
    """Yield the prefix of each of these consecutive samples, and the sample's number within that prefix."""
    shares = _shares(weights)
    taken = _taken_before(shares, samples.start)
    for sample in samples:
        prefix = int((shares * max(sample, 1) - taken).argmax())
        yield prefix, int(taken[prefix])
        taken[prefix] += 1


def samples_asked(weights: Sequence[float], run: MegatronRun) -> list[int]:
    """Give the number of samples that each prefix is built for."""
    if run.split is None and len(weights) == 1:  # per_split.json's only prefix is not blended
        return [run.train_samples]
    return [math.ceil(math.ceil(run.train_samples * share) * (1 + run.surplus)) for share in _normalized(weights)]


def _shuffle(values: NDArray[np.generic], apart_from: int, random: "np.random.RandomState") -> None:
    random.shuffle(values[:apart_from])
    random.shuffle(values[apart_from:])


def _find_tokens(
    order: NDArray[np.int32], lengths: NDArray[np.int32], tokens: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Find tokens of the documents in this order: each one's index in `order`, and its offset in that document."""
    indexes, offsets, before = np.empty_like(tokens), np.empty_like(tokens), 0
    for start in range(0, len(order), LIMITS.traced_at_once_documents):
        sizes = lengths[order[start : start + LIMITS.traced_at_once_documents]]
        ends = np.cumsum(sizes, dtype=np.int64) + before
        here = (before <= tokens) & (tokens < ends[-1])
        found = np.searchsorted(ends, tokens[here], "right")
        indexes[here], offsets[here] = start + found, tokens[here] - ends[found] + sizes[found]
        before = int(ends[-1])
    return indexes, offsets


def _read_lengths(index: Index, documents: int) -> NDArray[np.int32]:
    lengths = np.empty(documents, np.int32)
    for start in range(0, documents, LIMITS.traced_at_once_documents):
        stop = min(start + LIMITS.traced_at_once_documents, documents)
        lengths[start:stop] = index.lengths(start, stop)
    return lengths


def prefix_pieces(
    index: Index, asked: int, run: MegatronRun, numbers: Integers, sample_tokens: int
) -> Iterator[Pieces]:
    """Yield the first `sample_tokens` of each of these samples of one prefix, which was built for `asked` samples.

    As Megatron does, it holds 4 bytes for each document of each epoch, and some tens for each sample.
    """
    lengths = _read_lengths(index, round(training_share(run.split) * index.sequences))
    size, tokens = run.seq_length, int(lengths.sum(dtype=np.int64))
    if not tokens:
        raise BlendFileError(f"--split {run.split} leaves no document of {index.path} to train on. Check --split.")
    epochs = -(-(asked * size + 1) // tokens)
    samples, before_last_epoch = (epochs * tokens - 1) // size, ((epochs - 1) * tokens - 1) // size
    if numbers.max(initial=-1) >= samples:
        raise BlendFileError(
            f"With these arguments Megatron would draw more than the {samples:,} samples of {index.path}, and stop. "
            "Check --train-samples and --mid-level-dataset-surplus."
        )
    is_apart = epochs > 1 and asked - before_last_epoch < int(_LAST_EPOCH_SHARE * ((tokens - 1) // size))
    random = np.random.RandomState(run.seed)
    order = np.tile(np.arange(len(lengths), dtype=np.int32), epochs)
    _shuffle(order, len(order) - len(lengths) if is_apart else len(order), random)
    sample_order = np.arange(samples, dtype=np.uint32 if samples < 2**32 else np.int64)
    _shuffle(sample_order, before_last_epoch if is_apart else samples, random)
    firsts = sample_order[numbers].astype(np.int64) * size
    indexes, offsets = _find_tokens(order, lengths, np.column_stack([firsts, firsts + sample_tokens - 1]))
    at_once = max(1, LIMITS.batch_tokens // size)
    for first in range(0, len(numbers), at_once):
        own = slice(first, first + at_once)
        counts = indexes[own, 1] - indexes[own, 0] + 1
        documents, bounds = order[joined_ranges(indexes[own, 0], counts)].astype(np.int64), bounds_of(counts)
        whole = lengths[documents].astype(np.int64)
        starts, stops = np.zeros_like(whole), whole.copy()
        starts[bounds[:-1]], stops[bounds[1:] - 1] = offsets[own, 0], offsets[own, 1] + 1
        yield Pieces(Fragments(documents, starts, stops - starts), whole, counts)


def _excerpts(blocks: Iterable[Pieces]) -> Iterator[list[Excerpt]]:
    for (documents, starts, lengths), _, counts in blocks:
        excerpts = map(Excerpt, documents.tolist(), starts.tolist(), (starts + lengths).tolist())
        for count in counts.tolist():
            yield list(itertools.islice(excerpts, count))


def training_samples(
    weights: Sequence[float], indexes: Sequence[Index], run: MegatronRun, samples: range
) -> list[Sample]:
    """List these consecutive samples of a run over weighted prefixes. Empty documents are not counted."""
    draws, numbers = list(blend_order(weights, samples)), defaultdict(list)
    for prefix, number in draws:
        numbers[prefix].append(number)
    asked = samples_asked(weights, run)
    found = {}
    for prefix, own_numbers in numbers.items():
        pieces = prefix_pieces(indexes[prefix], asked[prefix], run, np.array(own_numbers), run.seq_length + 1)
        found[prefix] = iter(list(_excerpts(pieces)))  # as a list, so that one prefix's order is in memory at a time
    return [Sample(prefix, next(found[prefix])) for prefix, _ in draws]

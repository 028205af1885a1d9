"""Lists what Megatron's student reads, in its order, when it is given the printed arguments.

Under --dataloader-inter-document-masking, each piece of a document in a sample is a context of its own. All but a
sample's first piece begin where their documents do, so the teacher has seen most of them for the other outputs.
"""

import functools
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np

from tokenblend.arrays import Fragments, Integers, Table, bounds_of, joined_ranges
from tokenblend.export.batches import read_exactly
from tokenblend.export.formats.megatron import advised_run, as_printed, phase_samples
from tokenblend.export.formats.megatron_order import (
    MegatronRun,
    Pieces,
    blend_order,
    prefix_pieces,
    samples_asked,
    samples_taken,
)
from tokenblend.export.rows import Overlong, RowRule, fragments_of, kept_lengths, overlong_of
from tokenblend.export.shuffle import FRAGMENT
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.spec.checked import Spec
from tokenblend.store.manifest import SourceRecord, weighted_parts
from tokenblend.store.prefixes import Index


class WeightedPrefix(NamedTuple):
    weight: float
    path: str
    dtype: str
    sequences: int
    source: str
    overlong: Overlong
    part: int
    """Its number in the source."""
    sequences_before: int
    """Those of the source's earlier parts."""

    @property
    def name(self) -> str:
        """It has a hash of the tokens."""
        return self.path.rpartition("/")[2]

    def open(self) -> Index:
        path = f"{self.path}.idx"
        return Index(path, functools.partial(read_exactly, path), self.dtype, self.sequences, self.sequences)


class Share(NamedTuple):
    """Consecutive samples, of which a data-parallel rank takes every `ranks`th."""

    samples: range
    rank: int


@dataclass(frozen=True)
class StudentRun:
    run: MegatronRun
    """For a stage, its own phase, which Megatron shuffles as a run of its own."""
    first_sample: int
    all_samples: int
    """These two count over all stages."""
    ranks: int
    prefixes: list[WeightedPrefix]

    @classmethod
    def of(cls, spec: Spec, store: Folder, sources: Sequence[SourceRecord]) -> Self:
        prefixes = []
        for weight, source, part in weighted_parts(sources, "train"):
            number = source.train.index(part)
            before = sum(earlier.sequences for earlier in source.train[:number])
            path = store.path(f"{source.merged}/{part.name}")
            in_source = source.name, overlong_of(source), number, before
            prefixes.append(WeightedPrefix(as_printed(weight), path, source.dtype, part.sequences, *in_source))
        phases, trainer = phase_samples(spec.blend, sources), spec.blend.trainer
        own = phases[spec.stage or ""]
        all_samples = sum(map(len, phases.values()))
        return cls(advised_run(sources, trainer, len(own)), own.start, all_samples, trainer.world_size, prefixes)

    @property
    def _weights(self) -> list[float]:
        return [prefix.weight for prefix in self.prefixes]

    def order_parts(self) -> list[object]:
        """Give all that decides the order."""
        return [astuple(self.run), [(prefix.weight, prefix.name) for prefix in self.prefixes]]

    def _pieces(self, numbers: Iterable[int]) -> Iterator[tuple[WeightedPrefix, Iterator[Pieces]]]:
        """Give what the run takes from each of these prefixes, in the order in which it is taken."""
        asked, taken = samples_asked(self._weights, self.run), samples_taken(self._weights, self.run)
        for number in numbers:
            prefix, samples = self.prefixes[number], np.arange(taken[number])
            yield prefix, prefix_pieces(prefix.open(), asked[number], self.run, samples, self.run.seq_length)

    def prefixes_of(self, source: str) -> list[int]:
        return [number for number, prefix in enumerate(self.prefixes) if prefix.source == source]

    def new_contexts(self, source: str) -> Iterator[Fragments]:
        """Yield what the student reads of a source beyond the beginnings of the fragments that rows hold."""
        for prefix, blocks in self._pieces(self.prefixes_of(source)):
            for pieces in blocks:
                documents, starts, lengths = _beyond_rows(pieces, RowRule(self.run.seq_length, prefix.overlong))
                yield Fragments(prefix.sequences_before + documents, starts, lengths)

    def share(self, number: int) -> Share:
        """Give the samples of one file, counted within this stage."""
        span_samples = self.ranks * max(1, LIMITS.logits_file_tokens // self.run.seq_length)
        span, rank = divmod(number, self.ranks)
        return Share(range(self.run.train_samples)[span * span_samples :][:span_samples], rank)

    def shares(self, sources: Sequence[str]) -> Iterator[Table]:
        """Yield the pieces of each `share` in turn. They name their source by its number in `sources`."""
        first_samples = bounds_of(samples_taken(self._weights, self.run))
        with tempfile.TemporaryFile(prefix="tokenblend-") as file:
            counts = []
            for prefix, blocks in self._pieces(range(len(self.prefixes))):
                offsets = prefix.open().starts_bytes(0, prefix.sequences) // np.dtype(prefix.dtype).itemsize
                for pieces in blocks:
                    file.write(_table(prefix, sources.index(prefix.source), offsets, pieces.fragments).data)
                    counts.append(pieces.counts)
            file.flush()
            all_pieces, bounds = np.memmap(file, FRAGMENT, "r"), bounds_of(np.concatenate(counts))
            order = blend_order(self._weights, range(self.run.train_samples))
            for number in itertools.count(0, self.ranks):
                span = self.share(number).samples
                if not span:
                    return
                prefixes, within = np.fromiter(order, (np.int64, 2), len(span)).T
                for rank in range(self.ranks):
                    own = (first_samples[prefixes] + within)[rank :: self.ranks]
                    yield all_pieces[joined_ranges(bounds[own], bounds[own + 1] - bounds[own])].view(np.ndarray)


NO_RUN = StudentRun(MegatronRun(1, 0), 0, 0, 1, [])


def _beyond_rows(pieces: Pieces, rule: RowRule) -> Fragments:
    _, starts, lengths = pieces.fragments
    in_rows = fragments_of(kept_lengths(pieces.document_lengths, rule, None), rule)
    first_lengths = in_rows.lengths[in_rows.starts == 0]
    is_beginning = (starts == 0) & (lengths <= first_lengths)
    # Its mask decides whether rows hold the start of a long conversation. Asked for whole, that is found if they do.
    may_be_dropped = (pieces.document_lengths > rule.length) & (rule.overlong != "split")
    contexts = pieces.fragments._replace(lengths=np.where(is_beginning, first_lengths, lengths))
    return Fragments(*(values[~is_beginning | may_be_dropped] for values in contexts))


def _table(prefix: WeightedPrefix, source: int, document_offsets: Integers, fragments: Fragments) -> Table:
    documents, starts, lengths = fragments
    table = np.zeros(len(documents), FRAGMENT)
    table["source"], table["part"], table["number"] = source, prefix.part, prefix.sequences_before + documents
    table["offset_tokens"], table["start"], table["length"] = document_offsets[documents] + starts, starts, lengths
    return table

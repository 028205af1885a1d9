"""Writes the merged sources as one interleaved stream, in another trainer's format."""

import collections
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from tokenblend.documents.recipe import delimiter_id, eod_id
from tokenblend.errors import DataError, explaining
from tokenblend.formats.documents import Document, Export, Vocabulary
from tokenblend.formats.exports import export_format, export_options
from tokenblend.formats.fitting import fit_documents
from tokenblend.formats.interleave import SourceTokens, interleave
from tokenblend.fs.checksums import all_present
from tokenblend.fs.folder import Folder
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import ExportOptions
from tokenblend.steps.context import Context
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.reuse import check_merges
from tokenblend.steps.shares import source_records
from tokenblend.store import keys
from tokenblend.store.exports import ExportCounts, Exported, export_key
from tokenblend.store.layout import MANIFEST, Store, export_name
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.records import read_record, write_record
from tokenblend.tokenizer.pinning import PinnedTokenizer

_MOST_UNASKED_GROWTH = 100
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportJob:
    store: Store
    format: str
    options: ExportOptions
    vocabulary: Vocabulary
    masked: bool
    seed: int
    splits: dict[str, list[SourceTokens]]
    """The sources of "train" and of "valid"."""

    @property
    def name(self) -> str:
        supplies = [[(one.identity, one.drawn_tokens, one.eod_id) for one in split] for split in self.splits.values()]
        vocabulary = (self.vocabulary.size, self.vocabulary.delimiter_id, self.vocabulary.pad_id)
        format_parts = export_format(self.format).key_parts(self.output_to(self.store.root), self.options)
        key = export_key(self.options, vocabulary, self.masked, self.seed, supplies, format_parts)
        return export_name(self.format, key)

    def output_to(self, folder: Folder) -> Export:
        names = {split: [one.name for one in supplies] for split, supplies in self.splits.items()}
        return Export(folder, self.vocabulary, self.masked, self.seed, names)

    def documents(self, split: str, counts: Mapping[str, ExportCounts]) -> Iterator[Document]:
        """Give a split's documents in the export's order, cut to the format's rows, and count them by source."""
        format, supplies = export_format(self.format), self.splits[split]
        mixes = [[one] for one in supplies] if split == "valid" and format.validation_by_source else [supplies]
        documents = itertools.chain.from_iterable(interleave(mix, self.seed) for mix in mixes)
        return fit_documents(documents, format.longest_document(self.options), counts)

    @property
    def eos_id(self) -> int:
        """Give the token that was appended to the texts. If there is none, or several, give the tokenizer's EOS."""
        appended = {one.eod_id for one in self.splits["train"] if one.eod_id is not None}
        return appended.pop() if len(appended) == 1 else self.vocabulary.eos_id


class ExportedBlend(msgspec.Struct, frozen=True):
    record: Exported
    sources: dict[str, dict[str, ExportCounts]]
    """The record's counts by split, under the names that the sources have in this blend."""
    cached: bool
    eos_and_pad_ids: tuple[int, int]


@explaining()
def export(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportedBlend:
    context.raise_if_stopped()
    job = export_job(context, blend, merged, format)
    found = None if context.force else find_exported(job)
    if found is None:
        check_merges(context, merged.values())
        [(_, record)] = context.workers.run(run_export, [job])
    elif found.sources is None:
        _log.warning("Counting the tokens of the stored %s export, once: an earlier release did not.", format)
        [(_, counts)] = context.workers.run(count_export, [job])
        record = msgspec.structs.replace(found, sources=counts)
        write_record(job.store.root / job.name, MANIFEST, record)
    else:
        record = found
    assert record.sources is not None
    named = {
        split: dict(sorted(zip((one.name for one in job.splits[split]), counts, strict=True)))
        for split, counts in record.sources.items()
    }
    return ExportedBlend(record, named, found is not None, (job.eos_id, job.vocabulary.pad_id))


def export_job(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportJob:
    records = source_records(context.spec, blend, merged)
    unique, drawn = sum(one.counts.tokens for one in records), sum(one.drawn_tokens for one in records)
    refuse_unasked_growth(context.spec, unique, drawn, format)
    with_chat = {name for name, source in merged.items() if source.tokenized.record.has_chat}
    return describe_export(context.store, context.spec, blend.pinned, records, with_chat, format)


def describe_export(
    store: Store, spec: Spec, pinned: PinnedTokenizer, records: list[SourceRecord], with_chat: set[str], format: str
) -> ExportJob:
    """Describe an export by what a version records, so that `trace` can arrange it again."""
    eod_tokens = {source.entry.eod_token for source in spec.sources.values()}
    delimiter = delimiter_id(pinned, eod_tokens.pop() if len(eod_tokens) == 1 else spec.blend.eod_token)
    pad, eos = (delimiter if id is None else id for id in (pinned.tokenizer.pad_id, pinned.tokenizer.eod_id))
    vocabulary = Vocabulary(pinned.tokenizer.highest_id + 1, delimiter, pad, eos, pinned.name)
    supplies: dict[str, list[SourceTokens]] = {"train": [], "valid": []}
    for record in records:
        entry = spec.sources[record.name].entry
        end_id = eod_id(pinned, entry.eod_token) if entry.append_eod else None
        # A conversation's last token came from its template, and teaches the model to stop.
        end_id = None if record.name in with_chat and end_id != delimiter else end_id
        for split, parts, wanted in (("train", record.train, record.supplied_tokens), ("valid", record.valid, 0)):
            if tokens := sum(part.tokens for part in parts):
                prefixes = [store.root.path(f"{record.merged}/{part.name}") for part in parts]
                supplies[split].append(
                    SourceTokens(prefixes, tokens, wanted or tokens, end_id, keys.parts_key(parts), record.name)
                )
    valid_once = {supply.identity: supply for supply in supplies["valid"]}  # sources may share one validation file
    # Sorted by content, so that the order of the sources in the file changes nothing.
    train, valid = (
        sorted(split, key=lambda one: (one.identity, one.drawn_tokens))
        for split in (supplies["train"], valid_once.values())
    )
    masked = any(record.masked for record in records)
    options = export_options(spec.blend, format)
    return ExportJob(store, format, options, vocabulary, masked, spec.blend.seed, {"train": train, "valid": valid})


def refuse_unasked_growth(spec: Spec, unique: int, drawn: int, format: str) -> None:
    limited = spec.blend.target_tokens or any(source.entry.max_epochs for source in spec.sources.values())
    if not limited and drawn > _MOST_UNASKED_GROWTH * unique:
        raise DataError(
            f"To hold every document at these weights, {format} would repeat {unique:,} tokens to {drawn:,}. "
            "Set `target_tokens`, or allow it with `max_epochs`."
        )


def find_exported(job: ExportJob) -> Exported | None:
    exported = read_record(job.store.root / job.name, MANIFEST, Exported)
    return exported if exported and all_present(job.store.root / job.name, exported.files) else None


def _feed(job: ExportJob, consume: Callable[[str, Iterable[Document]], object]) -> dict[str, list[ExportCounts]]:
    """Pass each split's documents to `consume`, and count them by source."""
    format, counted = export_format(job.format), {}
    for split, supplies in job.splits.items():
        counts = {supply.name: ExportCounts() for supply in supplies}
        if supplies:
            consume(split, job.documents(split, counts))
        if not format.carries_masks:
            for count in counts.values():
                count.trainable_tokens = count.tokens
        counted[split] = list(counts.values())
    return counted


def count_export(job: ExportJob) -> dict[str, list[ExportCounts]]:
    """Count what the export holds by going through its documents again, without writing them."""
    return _feed(job, lambda _, documents: collections.deque(documents, maxlen=0))


def run_export(job: ExportJob) -> Exported:
    output, write = job.output_to(job.store.root / job.name), export_format(job.format).write
    output.folder.sweep()
    sources = _feed(job, lambda split, documents: write(output, job.options, split, documents))
    if not any(shard.split == "train" for shard in output.shards):
        raise DataError(
            f"`outputs.{job.format}`: no document has a trainable token within a row. Make the rows longer."
        )
    for count in (count for counts in sources.values() for count in counts):
        output.counts.update(truncated=count.truncated, dropped=count.dropped)
    exported = Exported(job.name, output.shards, dict(sorted((+output.counts).items())), sources)
    write_record(output.folder, MANIFEST, exported)
    return exported

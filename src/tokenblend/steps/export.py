"""Writes the merged sources as one interleaved stream, in another trainer's format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from tokenblend.documents.recipe import delimiter_id, eod_id
from tokenblend.errors import DataError, explaining
from tokenblend.executors.workers import Workers
from tokenblend.formats.documents import Export, MergedPart, SourceTokens, Vocabulary
from tokenblend.formats.exports import export_format, export_options
from tokenblend.formats.rows import Draw, allowed_overshoot, overlong_of
from tokenblend.formats.stream import Stream
from tokenblend.fs.checksums import DamagedFile, FileSum, all_present
from tokenblend.fs.folder import Folder
from tokenblend.spec.checked import Spec
from tokenblend.spec.outputs import ExportOptions
from tokenblend.steps.context import Context
from tokenblend.steps.export_shards import Totals, finished_earlier, forget_finished, write_missing
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.reuse import repair_merges
from tokenblend.steps.row_cuts import too_many_epochs_after_cuts
from tokenblend.steps.shares import source_records
from tokenblend.store import keys
from tokenblend.store.exports import ExportCounts, Exported, export_key
from tokenblend.store.layout import MANIFEST, Store, export_name
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.records import read_record, write_record
from tokenblend.tokenizer.pinning import PinnedTokenizer


@dataclass(frozen=True)
class ExportJob:
    store: Store
    format: str
    options: ExportOptions
    vocabulary: Vocabulary
    masked: bool
    seed: int
    has_budget: bool
    splits: dict[str, list[SourceTokens]]
    """The sources of "train" and of "valid"."""
    sums: dict[str, FileSum]
    """The checksums of their files, by path."""

    @property
    def name(self) -> str:
        supplies = [[(one.identity, one.drawn_tokens, one.eod_id) for one in split] for split in self.splits.values()]
        vocabulary = (self.vocabulary.size, self.vocabulary.delimiter_id, self.vocabulary.pad_id)
        format_parts = export_format(self.format).key_parts(self.options, self.vocabulary, self._names)
        sources = [*self.splits["train"], *self.splits["valid"]]
        rules = [(source.share_tokens, source.rows, source.most_overshoot) for source in sources]
        rows = [self.has_budget, rules] if any(source.rows or source.most_overshoot for source in sources) else None
        key = export_key(self.options, vocabulary, self.masked, self.seed, supplies, format_parts, rows)
        return export_name(self.format, key)

    @property
    def folder(self) -> Folder:
        return self.store.root / self.name

    @property
    def _names(self) -> dict[str, list[str]]:
        return {split: [one.name for one in supplies] for split, supplies in self.splits.items()}

    def check_options(self) -> None:
        export_format(self.format).longest_document(self.options)
        export_format(self.format).check_options(self.options, self.vocabulary)

    def streams(self) -> list[Stream]:
        """List the streams in the order of their shards. The first is the training split."""
        valid, folder, names = self.splits["valid"], self.folder, self._names
        valid_mixes = [[one] for one in valid] if export_format(self.format).validation_by_source else [valid]
        mixes = [("train", self.splits["train"]), *(("valid", mix) for mix in valid_mixes if mix)]
        exports = (
            Export(folder, self.vocabulary, self.masked, self.seed, self.has_budget, split, names[split], mix)
            for split, mix in mixes
        )
        return [Stream(self.format, self.options, export) for export in exports]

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
    record = found or _repairing(context, merged, lambda: _write(job, context.workers, context.force))
    _check_epochs(context.spec, job, record)
    named = {
        split: dict(sorted(zip((one.name for one in job.splits[split]), counts, strict=True)))
        for split, counts in record.sources.items()
    }
    return ExportedBlend(record, named, found is not None, (job.eos_id, job.vocabulary.pad_id))


def _check_epochs(spec: Spec, job: ExportJob, record: Exported) -> None:
    """A source that has nothing more to give makes up for its cuts by repeating."""
    for source, passes in zip(job.splits["train"], record.passes, strict=False):
        limit = spec.sources[source.name].entry.max_epochs
        if passes and passes > max(limit, 1):
            raise DataError(f"{source.name}: {too_many_epochs_after_cuts(job.format, passes, limit)}")


def export_job(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportJob:
    records = source_records(context.spec, blend, merged)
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
    sums: dict[str, FileSum] = {}
    options = export_options(spec.blend, format)
    for record in records:
        entry = spec.sources[record.name].entry
        end_id = eod_id(pinned, entry.eod_token) if entry.append_eod else None
        # A conversation's last token came from its template, and teaches the model to stop.
        end_id = None if record.name in with_chat and end_id != delimiter else end_id
        rows = export_format(format).row_rule(options, overlong_of(record))
        for split, parts in (("train", record.train), ("valid", record.valid)):
            if tokens := sum(part.tokens for part in parts):
                folder = store.root / record.merged
                own = [MergedPart(folder.path(one.name), record.dtype, record.masked, one.sequences) for one in parts]
                sums |= {folder.path(name): file for part in parts for name, file in part.files.items()}
                once = SourceTokens(own, tokens, tokens, end_id, keys.parts_key(parts), record.name, tokens, rows)
                supplies[split].append(_for_training(once, record) if split == "train" else once)
    valid_once = {supply.identity: supply for supply in supplies["valid"]}  # sources may share one validation file
    # Sorted by content, so that the order of the sources in the file changes nothing.
    train, valid = (
        sorted(split, key=lambda one: (one.identity, one.drawn_tokens))
        for split in (supplies["train"], valid_once.values())
    )
    masked = any(record.masked for record in records)
    splits, has_budget = {"train": train, "valid": valid}, bool(spec.blend.target_tokens)
    return ExportJob(store, format, options, vocabulary, masked, spec.blend.seed, has_budget, splits, sums)


def _for_training(source: SourceTokens, record: SourceRecord) -> SourceTokens:
    draw, allowed = Draw.of(record, source.rows), allowed_overshoot(record.drawn_tokens, source.rows)
    longest = 2 ** max(len(part.length_histogram) for part in record.train)
    may_overshoot = overlong_of(record) == "split" and longest > allowed and draw.supplied_tokens != draw.tokens
    return msgspec.structs.replace(
        source,
        drawn_tokens=draw.supplied_tokens,
        share_tokens=draw.share_tokens,
        most_overshoot=allowed if may_overshoot else None,
    )


def find_exported(job: ExportJob) -> Exported | None:
    exported = read_record(job.folder, MANIFEST, Exported)
    return exported if exported and exported.sources and all_present(job.folder, exported.files) else None


def _repairing(context: Context, merged: Mapping[str, MergedSource], work: Callable[[], Exported]) -> Exported:
    """The workers hash the merged files before they write anything. A source with a damaged one is merged again."""
    try:
        return work()
    except DamagedFile:
        repair_merges(context, merged.values())
    return work()


def _write(job: ExportJob, workers: Workers, force: bool) -> Exported:
    job.check_options()
    folder, totals = job.folder, Totals(streams := job.streams())
    folder.sweep()
    folder.delete(MANIFEST)  # it must not vouch for files that are being replaced
    if force:
        forget_finished(folder)
    for finished in finished_earlier(workers, folder):
        totals.add(finished)
    write_missing(workers, streams, job.sums, totals)
    counts = dict(sorted((+totals.counts).items()))
    exported = Exported(job.name, totals.shards, counts, totals.sources, totals.passes)
    write_record(folder, MANIFEST, exported)
    forget_finished(folder)
    folder.sweep()  # a worker may have died in this run
    return exported

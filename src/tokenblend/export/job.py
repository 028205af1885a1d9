"""Describes an export: its format, its sources and what it draws from each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenblend.documents.recipe import delimiter_id, eod_id
from tokenblend.documents.tokenizer.pinning import PinnedTokenizer
from tokenblend.export.batches import Export, MergedPart, SourceTokens, Vocabulary
from tokenblend.export.formats.format import ExportFormat, export_format
from tokenblend.export.merge import MergedSource
from tokenblend.export.rows import Draw, allowed_overshoot, overlong_of
from tokenblend.export.shard_set import ShardSet
from tokenblend.export.shares import source_records
from tokenblend.fs.checksums import FileSum
from tokenblend.fs.folder import Folder
from tokenblend.run.context import Context
from tokenblend.selection.blend import ResolvedBlend
from tokenblend.spec.checked import Spec
from tokenblend.store import keys
from tokenblend.store.annotations import PredictionReader
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.document_ids import DocumentIds
from tokenblend.store.exports import ExportCounts, Exported, export_key
from tokenblend.store.layout import Store, export_name
from tokenblend.store.manifest import SourceRecord, columns_of


@dataclass(frozen=True)
class ExportJob:
    store: Store
    format: ExportFormat[Any]
    vocabulary: Vocabulary
    columns: list[str]
    seeds: dict[str, int]
    """By split. Runs that differ only in `trainer.seed` validate on the same files."""
    has_budget: bool
    splits: dict[str, list[SourceTokens]]
    """The sources of "train" and of "valid"."""
    sums: dict[str, FileSum]
    """The checksums of their files, by path."""

    @property
    def name(self) -> str:
        supplies = [
            [
                (source.identity, source.drawn_tokens, source.eod_id, *filter(None, [source.drawn_documents]))
                for source in split
            ]
            for split in self.splits.values()
        ]
        vocabulary = (self.vocabulary.size, self.vocabulary.delimiter_id, self.vocabulary.pad_id)
        format_parts = self.format.key_parts(self.vocabulary, self._names)
        sources = [*self.splits["train"], *self.splits["valid"]]
        if named := [source.document_ids.merged for source in sources if source.document_ids]:
            format_parts = [format_parts, named]  # other texts may give the same tokens
        if annotated := [source.predictions.entry for source in sources if source.predictions]:
            format_parts = [format_parts, annotated]
        if any(source.keeps_order for source in sources):
            format_parts = [format_parts, [source.keeps_order for source in sources]]
        rules = [(source.share_tokens, source.rows, source.most_overshoot) for source in sources]
        rows = [self.has_budget, rules] if any(source.rows or source.most_overshoot for source in sources) else None
        masked = LOSS_MASK.name in self.columns  # each source's identity covers the values of its columns
        if self.seeds["train"] != self.seeds["valid"]:
            format_parts = [format_parts, self.seeds["train"]]
        key = export_key(self.format.options, vocabulary, masked, self.seeds["valid"], supplies, format_parts, rows)
        return export_name(self.format.name, key)

    @property
    def folder(self) -> Folder:
        return self.store.root / self.name

    @property
    def _names(self) -> dict[str, list[str]]:
        return {split: [source.name for source in supplies] for split, supplies in self.splits.items()}

    def check_options(self) -> None:
        self.format.check_options(self.vocabulary)

    def shard_sets(self) -> list[ShardSet]:
        """List the sets in the order of their shards. The first is the training split."""
        valid, folder, names = self.splits["valid"], self.folder, self._names
        valid_mixes = [[source] for source in valid] if self.format.validation_by_source else [valid]
        mixes = [("train", self.splits["train"]), *(("valid", mix) for mix in valid_mixes if mix)]
        exports = (
            Export(folder, self.vocabulary, self.columns, self.seeds[split], self.has_budget, split, names[split], mix)
            for split, mix in mixes
        )
        return [ShardSet(self.format, export) for export in exports]

    @property
    def eos_id(self) -> int:
        """Give the token that was appended to the texts. If there is none, or several, give the tokenizer's EOS."""
        appended = {source.eod_id for source in self.splits["train"] if source.eod_id is not None}
        return appended.pop() if len(appended) == 1 else self.vocabulary.eos_id


class ExportedBlend(msgspec.Struct, frozen=True):
    record: Exported
    sources: dict[str, dict[str, ExportCounts]]
    """The record's counts by split, under the names that the sources have in this blend."""
    cached: bool
    eos_and_pad_ids: tuple[int, int]


def export_job(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportJob:
    records = source_records(context.spec, blend, merged)
    with_chat = {name for name, source in merged.items() if source.tokenized.record.has_chat}
    return describe_export(context.store, context.spec, blend.pinned, records, with_chat, format)


def describe_export(
    store: Store, spec: Spec, pinned: PinnedTokenizer, records: list[SourceRecord], with_chat: set[str], name: str
) -> ExportJob:
    """Describe an export by what a version records, so that `trace` can arrange it again."""
    eod_tokens = {source.entry.eod_token for source in spec.sources.values()}
    delimiter = delimiter_id(pinned, eod_tokens.pop() if len(eod_tokens) == 1 else spec.blend.eod_token)
    pad, eos = (delimiter if id is None else id for id in (pinned.tokenizer.pad_id, pinned.tokenizer.eod_id))
    vocabulary = Vocabulary(pinned.tokenizer.highest_id + 1, delimiter, pad, eos, pinned.name)
    supplies: dict[str, list[SourceTokens]] = {"train": [], "valid": []}
    sums: dict[str, FileSum] = {}
    format = export_format(spec.blend, name).for_blend(spec, store.root, pinned.tokenizer, records)
    for record in records:
        entry = spec.sources[record.name].entry
        end_id = eod_id(pinned, entry.eod_token) if entry.append_eod else None
        # A conversation's last token came from its template, and teaches the model to stop.
        end_id = None if record.name in with_chat and end_id != delimiter else end_id
        rows = format.row_rule(overlong_of(record))
        for split, parts in (("train", record.train), ("valid", [] if format.follows_trainer else record.valid)):
            tokens = sum(part.tokens for part in parts)
            if tokens:
                folder = store.root / record.merged
                own = [MergedPart(folder.path(part.name), record.dtype, part.columns, part.sequences) for part in parts]
                sums |= {folder.path(name): file for part in parts for name, file in part.files.items()}
                once = SourceTokens(own, tokens, tokens, end_id, keys.parts_key(parts), record.name, tokens, rows)
                once = msgspec.structs.replace(once, keeps_order=record.is_mixed)
                if format.names_documents:
                    once = msgspec.structs.replace(once, document_ids=DocumentIds.of(store.root, record, split))
                if format.top_k and split in record.predictions:  # plans and ranks have none yet
                    reader = PredictionReader(store.root, record.predictions[split].entry)
                    once = msgspec.structs.replace(once, predictions=reader)
                supplies[split].append(_for_training(once, record) if split == "train" else once)
    valid_once = {supply.identity: supply for supply in supplies["valid"]}  # sources may share one validation file
    # Sorted by content, so that the order of the sources in the file changes nothing.
    train, valid = (
        sorted(split, key=lambda source: (source.identity, source.drawn_tokens))
        for split in (supplies["train"], valid_once.values())
    )
    splits, has_budget = {"train": train, "valid": valid}, bool(spec.blend.target)
    seeds = {"train": spec.blend.trainer.seed or spec.blend.seed, "valid": spec.blend.seed}
    return ExportJob(store, format, vocabulary, columns_of(records), seeds, has_budget, splits, sums)


def _for_training(source: SourceTokens, record: SourceRecord) -> SourceTokens:
    if record.drawn_documents:
        # A text that `overlong` has split counts once in the budget, and an export has each of its pieces.
        sequences = sum(part.sequences for part in record.train)
        drawn = max(1, round(sequences * record.drawn_documents / record.counts.documents))
        return msgspec.structs.replace(source, drawn_tokens=record.drawn_tokens, drawn_documents=drawn)
    draw, allowed = Draw.of(record, source.rows), allowed_overshoot(record.drawn_tokens, source.rows)
    longest = 2 ** max(len(part.length_histogram) for part in record.train)
    may_overshoot = overlong_of(record) == "split" and longest > allowed and draw.supplied_tokens != draw.tokens
    return msgspec.structs.replace(
        source,
        drawn_tokens=draw.supplied_tokens,
        share_tokens=draw.share_tokens,
        most_overshoot=allowed if may_overshoot else None,
    )

"""The export step: the merged sources as one interleaved stream, in another trainer's format."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tokenblend.documents.recipe import delimiter_id
from tokenblend.errors import DataError, explaining
from tokenblend.formats.documents import Export, Vocabulary
from tokenblend.formats.exports import export_format
from tokenblend.formats.interleave import SourceTokens, interleave
from tokenblend.formats.trainer_checks import export_options
from tokenblend.fs.checksums import all_present
from tokenblend.spec.loading import Spec
from tokenblend.spec.values import Section
from tokenblend.steps.context import Context
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.shares import source_records
from tokenblend.store import keys
from tokenblend.store.exports import Exported, export_key
from tokenblend.store.layout import MANIFEST, Store, export_name
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.records import read_record, write_record

_MOST_UNASKED_GROWTH = 100


@dataclass(frozen=True)
class ExportJob:
    store: Store
    format: str
    options: Section
    vocabulary: Vocabulary
    masked: bool
    seed: int
    train: list[SourceTokens]
    valid: list[SourceTokens]

    @property
    def name(self) -> str:
        supplies = [
            [(one.identity, one.drawn_tokens, one.eod_id) for one in split] for split in (self.train, self.valid)
        ]
        vocabulary = (self.vocabulary.size, self.vocabulary.delimiter_id, self.vocabulary.pad_id)
        return export_name(self.format, export_key(self.options, vocabulary, self.masked, self.seed, supplies))


class ExportedBlend(msgspec.Struct, frozen=True):
    record: Exported
    cached: bool


@explaining()
def export(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportedBlend:
    context.raise_if_stopped()
    job = export_job(context, blend, merged, format)
    if not context.force and (found := find_exported(job)):
        return ExportedBlend(found, cached=True)
    [(_, record)] = context.workers.run(run_export, [job])
    return ExportedBlend(record, cached=False)


def export_job(context: Context, blend: ResolvedBlend, merged: Mapping[str, MergedSource], format: str) -> ExportJob:
    spec, pinned = context.spec, blend.pinned
    records = source_records(spec, blend, merged)
    _refuse_unasked_growth(spec, records, format)
    eod_tokens = {source.entry.eod_token for source in spec.sources.values()}
    delimiter = delimiter_id(pinned, eod_tokens.pop() if len(eod_tokens) == 1 else spec.blend.eod_token)
    pad = pinned.tokenizer.pad_id
    vocabulary = Vocabulary(pinned.tokenizer.highest_id + 1, delimiter, delimiter if pad is None else pad)
    supplies: dict[str, list[SourceTokens]] = {"train": [], "valid": []}
    for record in records:
        tokenized = merged[record.name].tokenized
        eod_id = tokenized.resolved.recipe.eod_id
        # A conversation's last token came from its template, and teaches the model to stop.
        eod_id = None if tokenized.record.has_chat and eod_id != delimiter else eod_id
        for split, parts, wanted in (("train", record.train, record.drawn_tokens), ("valid", record.valid, 0)):
            if tokens := sum(part.tokens for part in parts):
                prefixes = [context.store.root.path(f"{record.merged}/{part.name}") for part in parts]
                supplies[split].append(
                    SourceTokens(prefixes, tokens, max(tokens, wanted), eod_id, keys.parts_key(parts))
                )
    valid_once = {supply.identity: supply for supply in supplies["valid"]}  # sources may share one validation file
    # Sorted by content, so that the order of the sources in the file changes nothing.
    train, valid = (
        sorted(split, key=lambda one: (one.identity, one.drawn_tokens))
        for split in (supplies["train"], valid_once.values())
    )
    masked = any(record.masked for record in records)
    options = export_options(spec.blend, format)
    return ExportJob(context.store, format, options, vocabulary, masked, spec.blend.seed, train, valid)


def _refuse_unasked_growth(spec: Spec, records: list[SourceRecord], format: str) -> None:
    unique, drawn = sum(one.counts.tokens for one in records), sum(one.drawn_tokens for one in records)
    limited = spec.blend.target_tokens or any(source.entry.max_epochs for source in spec.sources.values())
    if not limited and drawn > _MOST_UNASKED_GROWTH * unique:
        raise DataError(
            f"To hold every document at these weights, {format} would repeat {unique:,} tokens to {drawn:,}. "
            "Set `target_tokens`, or allow it with `max_epochs`."
        )


def find_exported(job: ExportJob) -> Exported | None:
    exported = read_record(job.store.root / job.name, MANIFEST, Exported)
    return exported if exported and all_present(job.store.root / job.name, exported.files) else None


def run_export(job: ExportJob) -> Exported:
    output = Export(job.store.root / job.name, job.vocabulary, job.masked, job.seed)
    output.folder.sweep()
    for split, supplies in (("train", job.train), ("valid", job.valid)):
        if supplies:
            export_format(job.format).write(output, job.options, split, interleave(supplies, job.seed))
    if not any(shard.split == "train" for shard in output.shards):
        raise DataError(
            f"`outputs.{job.format}`: no document has a trainable token within a row. Make the rows longer."
        )
    exported = Exported(job.name, output.shards, dict(sorted((+output.counts).items())))
    write_record(output.folder, MANIFEST, exported)
    return exported

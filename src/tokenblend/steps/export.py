"""The export step: the merged sources as one interleaved stream, in another trainer's format."""

from dataclasses import dataclass

import msgspec

from tokenblend.errors import DataError
from tokenblend.formats.documents import Export, Vocabulary
from tokenblend.formats.exports import export_format
from tokenblend.formats.interleave import SourceTokens, interleave
from tokenblend.fs.checksums import all_present
from tokenblend.hashing import key_of
from tokenblend.spec.values import Section
from tokenblend.store.layout import MANIFEST, Store
from tokenblend.store.records import Exported, read_record, write_record

EXPORT_VERSION = 1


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
        vocabulary = msgspec.structs.astuple(self.vocabulary)
        key = key_of(EXPORT_VERSION, self.options.model_dump(), vocabulary, self.masked, self.seed, supplies)
        return f"exports/{self.format}-{key}"


def find_exported(job: ExportJob) -> Exported | None:
    exported = read_record(job.store.root / job.name, MANIFEST, Exported)
    return exported if exported and all_present(job.store.root / job.name, exported.files) else None


def run_export(job: ExportJob) -> Exported:
    export = Export(job.store.root / job.name, job.vocabulary, job.masked, job.seed)
    export.folder.sweep()
    for split, supplies in (("train", job.train), ("valid", job.valid)):
        if supplies:
            export_format(job.format).write(export, job.options, split, interleave(supplies, job.seed))
    if not any(shard.split == "train" for shard in export.shards):
        raise DataError(
            f"`outputs.{job.format}`: no document has a trainable token within a row. Make the rows longer."
        )
    exported = Exported(job.name, export.shards, dict(sorted((+export.counts).items())))
    write_record(export.folder, MANIFEST, exported)
    return exported

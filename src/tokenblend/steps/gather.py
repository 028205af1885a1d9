"""The gather step: a source's selected documents as records, in input order, for the `records` export."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import msgspec

from tokenblend.errors import DataError
from tokenblend.export.formats.format import export_format
from tokenblend.export.gather import SPLITS, gather_jobs, gathered_key, run_gather_job, scorers_in, with_scores
from tokenblend.export.merge import MergedSource
from tokenblend.export.outputs import RECORDS
from tokenblend.export.record_columns import RecordRule
from tokenblend.export.room import check_room_for_records
from tokenblend.fs.checksums import all_present, check_files
from tokenblend.run.context import Context
from tokenblend.selection.choosing import make_order
from tokenblend.selection.fetch import ChunkFetcher
from tokenblend.sources.files import Listing
from tokenblend.steps.step import SourceStep
from tokenblend.store.gathered import Contents, Gathered, job_record_name
from tokenblend.store.layout import MANIFEST
from tokenblend.store.records import read_record, write_record


class GatheredSource(msgspec.Struct, frozen=True):
    merged: MergedSource
    """With its `gathered` set."""
    cached: bool


@dataclass(frozen=True)
class Gather(SourceStep[GatheredSource]):
    task = "gather"
    merged: Mapping[str, MergedSource]

    @property
    def source(self) -> MergedSource:
        return self.merged[self.name]

    @cached_property
    def rule(self) -> RecordRule:
        options = export_format(self.context.spec.blend, RECORDS).options
        all_sources = [source.tokenized.resolved for source in self.merged.values()]
        return RecordRule.of(options, self.source.tokenized.resolved, all_sources)

    def check(self) -> None:
        recipe, record = self.source.tokenized.resolved.recipe, self.source.tokenized.record
        if record.counts.truncated and recipe.has_turns(record.has_chat):
            raise DataError(
                f"`max_document_tokens` of {recipe.max_document_tokens:,} cuts {record.counts.truncated:,} of its "
                "responses. A trainer would close such a record as if it were complete. Raise it, or add to the "
                "source:\n  overlong: drop"
            )

    def key(self) -> str:
        return f"gathered/{gathered_key(self.source, self.rule)}"

    def find(self) -> GatheredSource | None:
        folder = self.context.store.root / self.key()
        record = read_record(folder, MANIFEST, Gathered)
        return self._described(record, cached=True) if record and all_present(folder, record.files) else None

    def make(self) -> GatheredSource:
        folder = self.context.store.root / self.key()
        self.context.progress[self.name].stage = "merging"
        merged = self.source.record
        indexes = {name: file for name, file in merged.files.items() if name.endswith(".idx")}
        check_files(self.context.store.root / merged.name, indexes, "Run the blend again.")  # they say where to cut
        folder.sweep()
        folder.delete(MANIFEST)  # it must not vouch for files that are being replaced
        jobs = gather_jobs(self.source, self.rule, folder, self.is_forced)
        if scorers := scorers_in(self.source, self.rule):
            jobs = with_scores(jobs, scorers, self._fetcher())
        by_number = {job.number: done for job, done in self.context.workers.run(run_gather_job, jobs)}
        parts = [by_number[number] for number in sorted(by_number)]
        pieces = {split: [piece for part in parts for piece in part.pieces[split]] for split in SPLITS}
        record = Gathered(self.key(), pieces, Contents.of_all([part.contents for part in parts]), self.rule.fields)
        write_record(folder, MANIFEST, record)
        folder.delete(*map(job_record_name, by_number))
        return self._described(record, cached=False)

    def _fetcher(self) -> ChunkFetcher:
        request, resolved = self.source.tokenized.request, self.source.tokenized.resolved
        files = [file for listing in (resolved.listing, resolved.valid_listing) if listing for file in listing.files]
        return make_order(self.context, request, Listing(files), resolved.load_memo(), self.is_forced).fetcher

    def _described(self, record: Gathered, cached: bool) -> GatheredSource:
        return GatheredSource(msgspec.structs.replace(self.source, gathered=record), cached)

    def show_done(self, output: GatheredSource) -> None:
        if not output.cached:
            self.context.progress[self.name].stage = "complete"


def check_room_to_gather(context: Context, steps: Iterable[Gather]) -> None:
    check_room_for_records(context, {step.key(): step.source.tokenized.record.counts for step in steps})

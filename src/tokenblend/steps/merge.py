"""The merge step: a source's selected documents, in input order, as Megatron .bin/.idx pairs.

Files that the store has already are linked. Each of a source's columns gets a file too, such as PREFIX.mask.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from tokenblend.documents.framing import split_tokens
from tokenblend.errors import DamagedChunk, DataError
from tokenblend.export.merge import MergedSource, merged_key, split_into_parts, write_part
from tokenblend.export.rows import MOST_LOST_SHARE, OVERLONG_CHOICES
from tokenblend.fs.checksums import all_present, first_damaged
from tokenblend.run.context import Context
from tokenblend.run.progress import Stage
from tokenblend.selection.recording import SelectedBlend, TokenizedSource
from tokenblend.steps.step import SourceStep
from tokenblend.store.layout import MANIFEST, Store, merged_name
from tokenblend.store.origins import documents_of
from tokenblend.store.prefixes import hash_of, label_of, part_names
from tokenblend.store.records import EntryLink, Merged, Part, read_record, write_record
from tokenblend.store.selections import read_selection


@dataclass(frozen=True)
class Merge(SourceStep[MergedSource]):
    task = "merge"
    selected: SelectedBlend

    @property
    def source(self) -> TokenizedSource:
        return self.selected.sources[self.name]

    def check(self) -> None:
        _refuse_cut_conversations(self.source)

    def key(self) -> str:
        return merged_key(self.source)

    def find(self) -> MergedSource | None:
        record = _read_intact(self.context.store, merged_name(self.source.record.name, self.key()))
        return MergedSource(self.source, record, cached=True) if record else None

    def make(self) -> MergedSource:
        context, store, key = self.context, self.context.store, self.key()
        context.progress[self.name].stage = "merging"
        name = merged_name(self.source.record.name, key)
        (store.root / name).sweep()
        twin = _twin(context, key, name)
        merged = _link(context, twin, name) if twin else _write(context, self.source, name)
        write_record(store.root / name, MANIFEST, merged)
        store.memo("merges", key, EntryLink).write(EntryLink(name))
        return MergedSource(self.source, merged, cached=False)

    def show_done(self, output: MergedSource) -> None:
        stage: Stage = "cached" if output.is_all_cached else "complete"
        if self.context.spec.blend.teacher:
            stage = "merged"
        self.context.progress[self.name].finish(stage, self.source.record.counts.tokens)


def _read_intact(store: Store, name: str) -> Merged | None:
    merged = read_record(store.root / name, MANIFEST, Merged)
    is_named = merged and all(hash_of(part.name) for part in merged.train + merged.valid)
    return merged if merged and is_named and all_present(store.root / name, merged.files) else None


def _refuse_cut_conversations(tokenized: TokenizedSource) -> None:
    """`overlong: split` asks that nothing be lost, and cannot say what to do with a conversation."""
    recipe, counts = tokenized.resolved.recipe, tokenized.record.counts
    if recipe.overlong != "split" or not recipe.max_document_tokens:
        return
    lost = counts.dropped.get("no_trainable_tokens", 0)
    read = counts.documents + counts.held_out + counts.not_sampled + lost
    if counts.truncated + lost > MOST_LOST_SHARE * read:
        raise DataError(
            f"`max_document_tokens` of {recipe.max_document_tokens:,} cuts {counts.truncated + lost:,} of {read:,} "
            f"conversations, and `overlong: split` splits only plain text. Raise it, {OVERLONG_CHOICES}"
        )


def _twin(context: Context, key: str, name: str) -> Merged | None:
    """Find a whole merge of the same tokens under another name. A source below its cap has one for every weight."""
    store = context.store
    latest = store.memo("merges", key, EntryLink).read() if store.root.is_local and not context.force else None
    twin = _read_intact(store, latest.name) if latest and latest.name != name else None
    if twin and first_damaged(store.root / twin.name, twin.files, "It is not used: the source is merged anew."):
        (store.root / twin.name).delete(MANIFEST)
        return None
    return twin


def _link(context: Context, twin: Merged, name: str) -> Merged:
    """Link the files of a merge of the same tokens into the entry `name`."""
    source, target = context.store.root / twin.name, context.store.root / name
    for part in twin.train + twin.valid:
        context.raise_if_stopped()
        for file in part.files:
            target.copy_from(source, file)
        write_record(target, f"{label_of(part.name)}.json", part)
    return Merged(name, twin.train, twin.valid)


def _write(context: Context, source: TokenizedSource, name: str) -> Merged:
    root, tokenized = context.store.root, source.record
    selection = read_selection(root, tokenized)
    if selection is None:
        raise DamagedChunk(f"The selection in {root.path(tokenized.name)} is missing or damaged.")
    folder, most_tokens = root / name, split_tokens(source.resolved.recipe)
    parts: dict[str, list[Part]] = {"train": [], "valid": []}
    for split, rows in (("train", selection.train), ("valid", selection.valid)):
        sizes, rest = split_into_parts(rows, np.dtype(tokenized.dtype).itemsize), iter(rows)
        # An upload to S3 needs its name before the first byte, so the hashes cannot come from the workers.
        hashes = (documents["tokens_hash"] for documents in documents_of(root, source.origins, split))
        names = part_names(split, [size.documents for size in sizes], hashes, most_tokens)
        for size, part_name in zip(sizes, names, strict=True):
            group = itertools.islice(rest, size.rows)
            record_name = f"{label_of(part_name)}.json"
            part = None if context.force else read_record(folder, record_name, Part)
            if (
                part is None
                or part.name != part_name
                or not all_present(folder, part.files)
                or first_damaged(folder, part.files)
            ):
                part = write_part(folder, part_name, group, size, source, context.workers)
            for _ in group:  # the rows of a part that was there already
                pass
            write_record(folder, record_name, part)
            parts[split].append(part)
    return Merged(name, parts["train"], parts["valid"])

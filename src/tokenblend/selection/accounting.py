"""Counts where every consumed record went."""

from collections import Counter
from dataclasses import dataclass, field

from tokenblend.fs.spill import Spool
from tokenblend.selection.choose import ConsumedChunk, DocumentSelection
from tokenblend.selection.used import IN_OTHER_STAGE
from tokenblend.selection.validation import IN_VALIDATION, LEFT_FOR_TRAINING
from tokenblend.store.records import Counts, Pick


@dataclass
class Totals:
    """What one pass over the consumed chunks adds up."""

    train: Spool[Pick] = field(default_factory=lambda: Spool(Pick))
    valid: Spool[Pick] = field(default_factory=lambda: Spool(Pick))
    keys: Spool[str] = field(default_factory=lambda: Spool(str, key=str))
    """Sorted, and a key comes once for each place that gave it."""
    dropped: Counter[str] = field(default_factory=Counter)
    records: int = 0
    not_sampled: int = 0
    unreadable: int = 0
    repaired: int = 0
    truncated: int = 0
    input_bytes: int = 0
    """Of training's listing."""
    masked: bool = False
    has_chat: bool = False
    has_bad: bool = False
    has_findings: bool = False

    def add(self, one: ConsumedChunk) -> None:
        summary, tally = one.chunk.summary, one.chunk.summary.tally
        self.not_sampled += summary.documents - (one.pick.documents if one.pick else 0)
        self.records += summary.documents
        for reason, documents in (summary.covered_documents | {"duplicate": one.duplicates}).items():
            if documents and reason not in (LEFT_FOR_TRAINING, IN_OTHER_STAGE):
                self.dropped[reason] += documents
                self.not_sampled -= documents
        for reason, records in tally.dropped.items():
            self.dropped[reason] += records
            self.records += records
        self.unreadable += summary.unreadable
        self.repaired += tally.repaired
        self.truncated += tally.truncated
        self.masked |= summary.masked
        self.has_chat |= tally.has_chat
        self.has_bad |= bool(tally.bad)
        self.has_findings |= bool(tally.findings)
        if one.chunk.memo.key:
            self.keys.append(one.chunk.memo.key)


def add_up(train: DocumentSelection, valid: DocumentSelection, own_validation_files: bool) -> Totals:
    """Say where each consumed record went. A chunk that both passes consumed counts as training saw it."""
    totals = Totals()
    for trained, held in train.beside(valid):
        if trained:
            totals.add(trained)
            totals.input_bytes += trained.chunk.memo.input_bytes
            if trained.pick:
                totals.train.append(trained.pick)
        if held and held.pick and valid.tokens:
            totals.valid.append(held.pick)
        if held and (own_validation_files or not trained):
            totals.add(held)
            totals.input_bytes += 0 if own_validation_files else held.chunk.memo.input_bytes
        elif held and held.pick:  # training's mask covers these and their copies, and only copies are dropped
            totals.dropped[IN_VALIDATION] -= held.pick.documents
    return totals


def count(totals: Totals, train: DocumentSelection, valid: DocumentSelection, size_bytes: int) -> Counts:
    return Counts(
        tokens=train.tokens,
        documents=train.documents,
        valid_tokens=valid.tokens,
        records=totals.records,
        held_out=valid.documents,
        not_sampled=totals.not_sampled,
        dropped=dict(sorted((+totals.dropped).items())),
        repaired=totals.repaired,
        truncated=totals.truncated,
        unread_bytes=0 if train.exhausted else max(0, size_bytes - totals.input_bytes),
    )

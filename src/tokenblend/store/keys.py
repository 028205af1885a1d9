"""The keys of the store's entries and of published versions, each with its fields listed.

The keys of chunks are in `options`, and `tokenizers` and `exports` have their own. A selection is found by
`SourceRequest.key`, which has its filters' keys. Users' stores rest on these digests: a key may gain an element only
when the feature that it stands for is in use.
"""

from collections.abc import Iterable

import msgspec

from tokenblend.fs.spill import DiskList
from tokenblend.hashing import checksum_of_blocks, key_of, streamed_key_of
from tokenblend.limits import LIMITS
from tokenblend.store.layout import INPUTS
from tokenblend.store.manifest import Manifest
from tokenblend.store.records import Part, SelectionRow, Tokenized
from tokenblend.store.selections import packed_list

SELECTION_VERSION = 3
"""Raise it when the same chunks and options would give another selection. Likewise for the steps below."""
MERGE_VERSION = 1
_UNVERSIONED_FILES = ("report.html", "bad_records.jsonl", "contamination.jsonl", INPUTS)
"""They hold messages or files' dates, and say nothing that the other fields do not decide."""


def listing_key(listings: Iterable[Iterable[tuple[str, str, str]]]) -> str:
    """Key the state of a source's input, given each file's origin, name and stamp."""
    return streamed_key_of([iter(files) for files in listings])


def memo_key(input_names: list[str], reading_key: str) -> str:
    """Key the folder of a source's memos. A new glob or a second path keeps it, and `a/train` and `b/train` differ."""
    return key_of(input_names, reading_key)


def benchmarks_key(scan_version: int, benchmarks: Iterable[tuple[str, int, str, str, str]]) -> str:
    """Key an index of benchmarks, given each one's name, n-gram, action, `reading_key` and `listing_key`."""
    return key_of(scan_version, list(benchmarks))


def select_key(requests: Iterable[tuple[str, str, str, str | None]]) -> str:
    """Key all that the select step is given: each source's name, request's key, tokenized entry and origins."""
    return key_of(SELECTION_VERSION, list(requests))


def rows_key(rows: DiskList[SelectionRow]) -> str:
    fields = ((row.key, row.content, row.documents, row.tokens, row.bits) for row in rows)
    return checksum_of_blocks(packed_list(len(rows), fields))


def tokens_key(train_key: str, valid_key: str) -> str:
    """Key the selected tokens alone, given each split's `rows_key`."""
    return key_of(train_key, valid_key)


def tokenized_key(tokenized: Tokenized) -> str:
    counts = tokenized.counts
    fields = {
        "name": "",
        "chunks": tokenized.chunks,
        "selection_checksum": tokenized.selection_checksum,
        "tokens_key": tokenized.tokens_key,
        "valid_key": tokenized.valid_key,
        "dtype": tokenized.dtype,
        "masked": tokenized.masked,
        "has_chat": tokenized.has_chat,
        "chunk_count": tokenized.chunk_count,
        "counts": {
            "tokens": counts.tokens,
            "documents": counts.documents,
            "valid_tokens": counts.valid_tokens,
            "records": counts.records,
            "held_out": counts.held_out,
            "not_sampled": counts.not_sampled,
            "dropped": counts.dropped,
            "repaired": counts.repaired,
            "truncated": counts.truncated,
            "unread_bytes": counts.unread_bytes,
        },
        "exhausted": tokenized.exhausted,
        # A reason is as its chunk recorded it, so rewording one moves no key in a store that has the chunk.
        "bad": [
            {"file": bad.file, "line": bad.line, "reason": bad.reason} | _if_used(after_byte=bad.after_byte)
            for bad in tokenized.bad
        ],
    }
    hits = [[hit.benchmark, hit.item, hit.item_text, hit.file, hit.row, hit.id, hit.dropped] for hit in tokenized.hits]
    findings = [[one.kind, one.count, one.first.file, one.first.line, one.first.reason] for one in tokenized.findings]
    later = _if_used(findings=findings or None, hits=[hits, tokenized.hit_counts] if hits else None)
    later |= _if_used(near_pairs=msgspec.to_builtins(tokenized.near_pairs) or None)
    later |= _if_used(scores=tokenized.score_filters_key, train_truncated=tokenized.train_truncated)
    later |= _if_used(repeated_truncated=tokenized.repeated_truncated or None)
    return key_of(
        SELECTION_VERSION, fields | later | _if_used(repeated=tokenized.repeated, bad_bytes=tokenized.bad_bytes or None)
    )


def merged_key(tokenized: Tokenized) -> str:
    return key_of(
        MERGE_VERSION, tokenized.tokens_key, tokenized.dtype, tokenized.masked, LIMITS.part_bytes, LIMITS.part_documents
    )


def parts_key(parts: list[Part]) -> str:
    """Key merged tokens by their pieces' checksums. It seeds their shuffle in an export."""
    return key_of([[file.pieces for file in part.files.values()] for part in parts])


def version_key(manifest: Manifest) -> str:
    """Key what a version gives its trainer, and where that came from. No warning is part of it."""
    sources = [
        [
            [source.name, source.weight, source.cap, source.drawn_tokens, source.tokenized, source.merged],
            [source.options_key, source.validation_rule, source.origins],
            [source.input.location, source.input.commit, source.input.files, source.input.size_bytes],
            *sorted([split, predictions.entry] for split, predictions in source.predictions.items()),
        ]
        for source in manifest.sources
    ]
    files = {
        name: file.pieces
        for name, file in manifest.files.items()
        if name not in _UNVERSIONED_FILES and name.partition("/")[0] not in manifest.exports
    }
    return key_of(
        [manifest.name, manifest.target_tokens, manifest.seed, manifest.store],
        [manifest.tokenizer.name, manifest.tokenizer.commit, manifest.tokenizer.key],
        sources,
        {name: export.entry for name, export in manifest.exports.items()},
        files,
        *([stage.name, stage.version] for stage in manifest.stages),
        *([manifest.stage] if manifest.stage else []),
        *([{"inputs": manifest.inputs_key}] if manifest.inputs_key else []),
    )[:20]


def _if_used(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}

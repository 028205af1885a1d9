"""The folders and file names of a store and of an output folder. An entry exists once its manifest does."""

import contextlib
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease, live_leases
from tokenblend.hashing import key_of
from tokenblend.store.copies import refuse_copy_as_store
from tokenblend.store.memos import USES, Memo, MemoUse

T = TypeVar("T")
MANIFEST = "manifest.json"
SELECTION = "selection.msgpack"
INPUTS = "inputs.jsonl.gz"
CURRENT = "current"
"""In an output folder: the pointer to one of its versions."""
VERSIONS, LOCKS, UNANNOUNCED = "versions", ".locks", ".unannounced.json"
STAGES = "stages"
"""In an output folder: a pointer to each stage of the current version."""
SWEEP, SWEEP_INDEX = "sweep", "index.json"
"""In an output folder: the folder of a sweep's variants, and in that, the file that lists them."""
REPORT = "report.html"
BESIDE_REPORT = ("config.yaml", "bad_records.jsonl", "contamination.jsonl", MANIFEST)
"""What a report links to. These lie beside it wherever it is, if its version has them."""
TOP_LEVEL = ("data_blend.txt", "per_split.json", REPORT, *BESIDE_REPORT)
"""The current version's files that an output folder also has at its top."""

ENTRY_DEPTH = {
    "tokenized": 4,
    "merged": 4,
    "gathered": 2,
    "origins": 2,
    "annotations": 2,
    "exports": 2,
    "tokenizers": 2,
}
KINDS = (*ENTRY_DEPTH, "predictions", "scores", "chunks", "memos")
FINISHED_SHARD = r"shard-\d+-\d+\.json"


@dataclass(frozen=True)
class Store:
    root: Folder
    memo_use: MemoUse = field(default_factory=MemoUse, init=False, compare=False, repr=False)
    """This run's. It is saved at the end of `in_use`."""

    def chunks(self, recipe_key: str) -> Folder:
        return self.root / f"chunks/{recipe_key[:16]}"

    def tokenizer(self, key: str) -> Folder:
        return self.root / f"tokenizers/{key}"

    def scores(self, scorer_key: str) -> Folder:
        return self.root / scores_name(scorer_key)

    def probes(self, name_key: str) -> Folder:
        """Hold what servers have answered under one name. No memos: the key of a teacher's cache is made from one."""
        return self.root / f"probes/{name_key}"

    def memo(self, kind: str, key: str, type: type[T]) -> Memo[T]:
        """Give a memo. `gc` keeps it, and files beside it whose names end in its key, with what this run publishes."""
        self.memo_use.memos.add(f"{kind}/{key}")
        return Memo(self.memos(kind), key, type)

    def memos(self, kind: str) -> Folder:
        return self.root / f"memos/{kind}"

    @property
    def published(self) -> Folder:
        return self.root / "published"

    @property
    def leases(self) -> Folder:
        return self.root / "leases"

    @contextlib.contextmanager
    def in_use(self) -> Iterator[str]:
        """Keep `gc` from deleting, and give the lease's name. Each side writes its lease before it looks."""
        refuse_copy_as_store(self.root)
        with lease(self.leases, "run") as name:
            if live_leases(self.leases, "gc"):
                logging.getLogger(__name__).warning("Waiting for `tokenblend gc` to finish with the store.")
                while live_leases(self.leases, "gc"):
                    time.sleep(0.2)
            yield name
            if self.memo_use.versions:
                self.memo_use.save(self.memos(USES))


def entry_name(step: str, source_label: str, tokenizer_label: str, cap: int | None, unit: str, key: str) -> str:
    return f"{step}/{source_label}/{tokenizer_label}/{'full' if cap is None else f'{unit}{cap}'}-{key}"


def registration_name(output_dir: str, version: str) -> str:
    return f"{key_of(output_dir)[:16]}-{version}.json"


def reservation_name(chunks: Folder, entry: str) -> str:
    """Name the lease that keeps ranks' chunks until a blend is published with an `entry` of that source and cap."""
    return f"reserved-{chunks.url.rpartition('/')[2]}-{source_and_cap_key(entry)}"


def source_and_cap_key(entry: str) -> str:
    return key_of(entry.rpartition("-")[0])


def merged_name(tokenized_name: str, key: str) -> str:
    """Name the merge of a tokenized entry: the same input, tokenizer and cap, with another key."""
    return f"merged/{tokenized_name.removeprefix('tokenized/').rpartition('-')[0]}-{key}"


def scores_name(scorer_key: str) -> str:
    return f"scores/{scorer_key}"


def export_name(format: str, key: str) -> str:
    return f"exports/{format}-{key}"


def finished_shard_name(shard_set: int, number: int) -> str:
    """Name the record that commits one shard. It is there until the export has its manifest."""
    return f"shard-{shard_set}-{number:06d}.json"


def is_finished_shard(name: str) -> bool:
    return re.fullmatch(FINISHED_SHARD, name) is not None


def version_name(version: str) -> str:
    """Name a version's folder within its output folder."""
    return f"{VERSIONS}/{version}"


def version_in(path: str) -> str | None:
    """Give the version that a path or a pointer ends in."""
    match = re.search(rf"(?:^|/){VERSIONS}/([0-9a-f]{{20}})/?$", path)
    return match[1] if match else None

"""The documents that earlier stages, or the versions named by `after`, have used, and choosing others."""

import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.selection.choose import DocumentSelection, Seen, take
from tokenblend.selection.masks import Hashed, HashList, Mask, NotUsedTimes, save_hashes
from tokenblend.selection.sampling import SampleOrder
from tokenblend.store.layout import Store
from tokenblend.store.origins import Origins, documents_of

ALREADY_USED = "already_used"
IN_OTHER_STAGE = "in_other_stage"
"""The reason of the mask that moves a stage on through the sample order. It drops nothing."""


@dataclass(frozen=True)
class Recorded:
    """One split of a source, as its origins list it."""

    store: Folder
    origins: Origins
    split: str

    @property
    def key(self) -> str:
        return f"{self.origins.name}/{self.split}"

    def hashes(self, of: Hashed) -> Iterator[NDArray[np.uint64]]:
        blocks = documents_of(self.store, self.origins, self.split)
        return (block["id" if of == "text" else "tokens_hash"].copy() for block in blocks)


def _joined(parts: Iterable[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    return np.concatenate([np.empty(0, np.uint64), *parts])


@dataclass(frozen=True)
class Used:
    """Groups of documents: one for each stage. Their hashes are read when a source first has to choose anew."""

    store: Store
    groups: Sequence[Sequence[Recorded]]
    _lock: threading.Lock = field(default_factory=threading.Lock, compare=False)

    @property
    def keys(self) -> list[list[str]]:
        return [sorted(split.key for split in group) for group in self.groups]

    def masks(self) -> list[Mask]:
        """Cover every one of these documents."""
        return [HashList(ALREADY_USED, of, *saved) for of, saved in self._saved().items()]

    def unless_used(self, times: int) -> Mask:
        return NotUsedTimes(IN_OTHER_STAGE, times, self._saved()["text"], self._saved()["tokens"])

    def _saved(self) -> dict[Hashed, tuple[str, str]]:
        with self._lock:
            return self._files

    @functools.cached_property
    def _files(self) -> dict[Hashed, tuple[str, str]]:
        return {"text": self._save("text"), "tokens": self._save("tokens")}

    def _save(self, of: Hashed) -> tuple[str, str]:
        groups = (itertools.chain.from_iterable(split.hashes(of) for split in group) for group in self.groups)
        hashes = _joined(np.unique(_joined(group)) for group in groups)
        hashes.sort()
        return save_hashes(hashes, self.store)


@dataclass(frozen=True)
class Earlier:
    """What a source must know of the stages before this one."""

    used: Used
    new_tokens: int | None
    new_documents: int | None
    """How much more of the source the run may reach, under `simulate_tokens` and `max_samples`."""


def take_next(
    order: SampleOrder,
    masks: Sequence[Mask],
    max_tokens: int,
    max_documents: int | None,
    seen: Seen | None,
    earlier: Earlier,
) -> DocumentSelection:
    """Go on in the sample order where the earlier stages stopped. When it runs out, start again with the least used."""
    taken = DocumentSelection()
    if 0 not in (earlier.new_tokens, earlier.new_documents):
        new_tokens = min(max_tokens, earlier.new_tokens or max_tokens)
        taken = take(order, [*masks, earlier.used.unless_used(0)], new_tokens, earlier.new_documents, seen)
    for times in range(1, len(earlier.used.groups) + 1):
        room_documents = max_documents and max_documents - taken.documents
        if taken.tokens >= max_tokens or room_documents == 0:
            break
        again = [*masks, earlier.used.unless_used(times)]
        taken.add_repeats(take(order, again, max_tokens - taken.tokens, room_documents, seen))
    return taken

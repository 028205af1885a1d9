"""The documents that earlier stages, other sources or the versions named by `after` have used, and choosing others."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenblend.fs.folder import Folder
from tokenblend.selection.filters.filter import Hashed, HashList, Mask, NotUsedTimes, save_hashes
from tokenblend.selection.take import DocumentSelection, Seen, take
from tokenblend.selection.walk import SampleOrder
from tokenblend.store.layout import Store
from tokenblend.store.origins import Origins, documents_of

ALREADY_USED = "already_used"
IN_OTHER_STAGE = "in_other_stage"
"""The reason of the mask that moves a stage or a source on through the sample order. It drops nothing."""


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
    """Groups of documents: one for each stage or source. Their hashes are read when they are first needed."""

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
    max_tokens: int | None,
    max_documents: int | None,
    seen: Seen | None,
    earlier: Earlier | None,
    shared: Used | None = None,
) -> DocumentSelection:
    """Go on in the sample order where the earlier stages stopped. When it runs out, start again with the least used.

    `shared` has what other sources have taken of the same input. Those documents come last.
    """

    def take_any(tokens: int | None, documents: int | None, *more: Mask) -> DocumentSelection:
        return take(order, [*masks, *more], tokens, documents, seen)

    def take_unshared_first(tokens: int | None, documents: int | None, *more: Mask) -> DocumentSelection:
        if shared is None:
            return take_any(tokens, documents, *more)
        taken = take_any(tokens, documents, *more, shared.unless_used(0))
        _fill_up(taken, shared, tokens, documents, lambda *limits_and_mask: take_any(*limits_and_mask, *more))
        taken.repeated = (0, 0)  # they are new to this source
        return taken

    if earlier is None or max_tokens is None:
        return take_unshared_first(max_tokens, max_documents)
    taken = DocumentSelection()
    if 0 not in (earlier.new_tokens, earlier.new_documents):
        new_tokens = min(max_tokens, earlier.new_tokens or max_tokens)
        taken = take_unshared_first(new_tokens, earlier.new_documents, earlier.used.unless_used(0))
    _fill_up(taken, earlier.used, max_tokens, max_documents, take_unshared_first)
    return taken


def _fill_up(
    taken: DocumentSelection,
    used: Used,
    max_tokens: int | None,
    max_documents: int | None,
    take_more: Callable[[int | None, int | None, Mask], DocumentSelection],
) -> None:
    """Add documents that have been used once, then twice and so on, until a limit is met."""
    for times in range(1, len(used.groups) + 1):
        room_tokens = max_tokens and max(0, max_tokens - taken.tokens)
        room_documents = max_documents and max_documents - taken.documents
        if 0 in (room_tokens, room_documents):
            return
        taken.add_repeats(take_more(room_tokens, room_documents, used.unless_used(times)))

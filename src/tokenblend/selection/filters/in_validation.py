"""The filters that keep training and validation apart: a source's own, and that of every other source."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenblend.selection.filters.filter import NOT_SAMPLED, ChunkFacts, Filter, Flags
from tokenblend.selection.filters.listed import Listed, save_if_any
from tokenblend.store.chunks import ChunkIndex
from tokenblend.store.layout import Store


class InValidation(Listed, frozen=True):
    """Keeps validation documents out of training, with their copies and the other responses to their prompts."""

    reason = "in_validation"

    @classmethod
    def of(
        cls, store: Store, ids: NDArray[np.uint64], tokens: NDArray[np.uint64], prompts: NDArray[np.uint64]
    ) -> "InValidation":
        return cls(save_if_any(ids, store), save_if_any(tokens, store), save_if_any(prompts, store))


class PromptsAbove(Filter, frozen=True):
    """Leaves the documents whose prompt has a key above `last` to training. A text's key is its id."""

    reason = NOT_SAMPLED
    last: int
    common: tuple[int, ...] = ()
    """Keys that are passed over: for the whole prompt's, and then for the document's id."""
    drops_common: bool = False
    """Whether it also leaves every document whose whole prompt is common."""

    def up_to(self, last: int) -> "PromptsAbove":
        return msgspec.structs.replace(self, last=last)

    def keys_of(self, index: ChunkIndex) -> NDArray[np.uint64]:
        keys = index.text_hashes
        if index.packed_prompts:
            first_questions, whole_prompts = index.prompts.T
            for preferred in (whole_prompts, first_questions):
                keys = np.where(np.isin(preferred, np.array(self.common, np.uint64)), keys, preferred)
        return keys

    def drops(self, chunk: ChunkFacts) -> Flags:
        dropped = self.keys_of(chunk.index) > np.uint64(self.last)
        if self.drops_common:
            dropped |= np.isin(chunk.index.prompts, np.array(self.common, np.uint64)).all(axis=1)
        return dropped

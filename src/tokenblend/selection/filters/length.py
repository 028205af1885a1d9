"""`min_document_tokens`. The upper limit is no filter, since it may cut documents, and so is part of a chunk."""

from tokenblend.selection.filters.filter import ChunkFacts, Filter, Flags


class TooShort(Filter, frozen=True):
    reason = "too_short"
    min_tokens: int

    def drops(self, chunk: ChunkFacts) -> Flags:
        return chunk.index.lengths < self.min_tokens

"""Cuts documents to the length of an export's rows, and counts what each source keeps and loses."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tokenblend.formats.documents import Document
from tokenblend.store.exports import ExportCounts


def fit_documents(
    documents: Iterable[Document], longest: int | None, counts: Mapping[str, ExportCounts]
) -> Iterator[Document]:
    """Yield the documents cut to `longest` tokens, and add each to the counts of its source.

    A cut document gets no end token, which would teach a false ending. One with nothing left to predict is dropped.
    """
    for document in documents:
        count, length = counts[document.source], len(document.ids)
        if longest is not None:
            mask = None if document.mask is None else document.mask[:longest]
            if min(length, longest) < 2 or (mask is not None and not mask[1:].any()):
                count.dropped += 1
                count.dropped_tokens += length
                continue
            if length > longest:
                count.truncated += 1
                count.truncated_tokens += length - longest
                document, length = document._replace(ids=document.ids[:longest], mask=mask), longest
        count.documents += 1
        count.tokens += length
        count.trainable_tokens += length if document.mask is None else int(np.count_nonzero(document.mask))
        yield document

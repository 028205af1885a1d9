"""From the characters that are trained on to the tokens that are."""

import unicodedata

import numpy as np

from tokenblend.documents.chat import Span
from tokenblend.errors import DataError
from tokenblend.store.options import Recipe
from tokenblend.store.tokenizers import BACKEND
from tokenblend.tokenizer.engines import TokenizerFiles, reference, token_sizes_bytes


def token_mask(recipe: Recipe, text: str, ids: bytes, spans: list[Span], parse_special_tokens: bool) -> bytes:
    """One byte per token: 1 if any of its characters lies in a span."""
    files = TokenizerFiles.at(recipe.tokenizer_folder)
    if recipe.engine == "fastokens":
        # A byte-level token has a fixed size, so positions follow from the ids without tokenizing again.
        sizes, normalizes = token_sizes_bytes(files)
        ends = np.cumsum(sizes[np.frombuffer(ids, recipe.dtype)])
        in_bytes = (lambda at: at) if text.isascii() else (lambda at: len(text[:at].encode()))
        if len(ends) and ends[-1] == in_bytes(len(text)) and (not normalizes or unicodedata.is_normalized("NFC", text)):
            mask = bytearray(len(ends))
            for start, end in spans:
                if start < end:
                    first, last = np.searchsorted(ends, (in_bytes(start), in_bytes(end) - 1), "right")
                    mask[first : last + 1] = b"\1" * (last + 1 - first)
            return bytes(mask)
    if recipe.engine in ("transformers", "remote_code") and files.folder.size_bytes(BACKEND) is None:
        raise DataError("needs a loss mask, and this tokenizer gives no character offsets. Set `loss_mask: false`.")
    starts, ends = reference(files).character_spans(text, parse_special_tokens).T
    if len(starts) * np.dtype(recipe.dtype).itemsize != len(ids):
        raise DataError("needs a loss mask, and this tokenizer's offsets do not match its ids. Set `loss_mask: false`.")
    covered = np.zeros(len(starts), bool)
    for start, end in spans:
        covered |= (starts < end) & (ends > start) & (start < end)
    return covered.tobytes()

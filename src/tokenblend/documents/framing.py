"""The tokens around a document, and the limit on its length. Documents are the bytes of their ids."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenblend.hashing import Bytes
from tokenblend.store.chunks import Chunk, Tally, build_chunk, chunk_of_payload, slices, with_computed
from tokenblend.store.options import Recipe


def split_tokens(recipe: Recipe) -> int | None:
    """Give the length at which plain texts are split. They stay whole in their chunks, and the merge splits them."""
    return recipe.max_document_tokens if recipe.splits_texts else None


class Framer:
    def __init__(self, recipe: Recipe, tally: Tally) -> None:
        self.recipe, self.tally = recipe, tally
        self.width = np.dtype(recipe.dtype).itemsize
        self.prefix, self.suffix = self._packed(recipe.prefix_ids), self._packed(recipe.suffix_ids)
        self.eod = self._packed(() if recipe.eod_id is None else (recipe.eod_id,))
        # A text may spell out the BOS or EOS that its tokenizer adds. The other tools then write two.
        self.avoids_doubles = recipe.parse_special_tokens and not recipe.compat and bool(self.prefix or self.suffix)
        self.text_limit = None if split_tokens(recipe) else recipe.max_document_tokens
        self.documents: list[bytes] = []
        self.lines: list[int] = []
        self.masks: dict[int, bytes] = {}
        self._joined: tuple[bytes, NDArray[np.int64]] | None = None
        """In place of `documents`: all of them, and the length of each."""

    def _packed(self, ids: tuple[int, ...]) -> bytes:
        return np.array(ids, self.recipe.dtype).tobytes()

    def add_texts(self, ids: NDArray[np.integer], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[Bytes]:
        """Add a text for every line, as ranges of `ids`, and give their `bodies`.

        Usually that copies the ids once, straight into the chunk.
        """
        recipe, bodies = self.recipe, self.bodies(ids, starts, ends)
        lengths = ends - starts + len(self.prefix + self.eod) // self.width
        is_usual = (
            bodies
            and (ends > starts).all()
            and not (self.suffix or self.avoids_doubles)
            and lengths.max() < (self.text_limit or math.inf)
            and (recipe.compat or recipe.eod_id is None or (ids[ends - 1] != recipe.eod_id).all())
        )
        if not is_usual:
            for line, body in enumerate(bodies):
                self.add_text(line, bytes(body))
            return bodies
        parts: list[Bytes] = [self.eod + self.prefix] * (2 * len(bodies) + 1)
        parts[0], parts[1::2], parts[-1] = self.prefix, bodies, self.eod
        self._joined = (b"".join(parts), lengths)
        self.lines += range(len(bodies))
        return bodies

    def bodies(self, ids: NDArray[np.integer], starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[Bytes]:
        """Give ranges of `ids` as bytes of the recipe's type."""
        stored = ids.view(self.recipe.dtype) if ids.itemsize == self.width else ids.astype(self.recipe.dtype)
        return slices(stored.view(np.uint8).data, starts * self.width, ends * self.width)

    def add_text(self, line: int, body: bytes, mask: bytes | None = None) -> None:
        recipe = self.recipe
        if not body and not recipe.keep_empty:
            self.tally.drop("empty")
            return
        if self.avoids_doubles:
            start = len(self.prefix) if body.startswith(self.prefix) else 0
            body = body[start:].removesuffix(self.suffix)
            mask = mask and mask[start // self.width :][: len(body) // self.width]
        framed = self.prefix + body + self.suffix
        # The other tools append to whatever is not empty, even if it ends in the token already.
        wanted = bool(framed) if recipe.compat else not (body + self.suffix).endswith(self.eod)
        eod = self.eod if wanted else b""
        if mask is not None:
            ending = b"\1" * (len(self.suffix + eod) // self.width)
            self.add(line, framed + eod, bytes(len(self.prefix) // self.width) + mask + ending)
        elif not recipe.has_plain_texts:
            self.add(line, framed + eod)
        elif recipe.compat == "modelopt":
            self.add(line, framed, after=eod, is_text=True)
        else:
            self.add(line, framed + eod, kept_ending=(self.suffix + eod) or self.eod, is_text=True)

    def add(
        self,
        line: int,
        document: bytes,
        mask: bytes | None = None,
        kept_ending: bytes = b"",
        after: bytes = b"",
        is_text: bool = False,
    ) -> None:
        """Add a document. A cut text keeps its ending; a cut response gets none, or it would teach stopping early."""
        limit = self.text_limit if is_text or self.recipe.shard_format else self.recipe.max_document_tokens
        overlong = limit is not None and len(document) > limit * self.width
        if limit and overlong:
            if self.recipe.overlong == "drop":
                self.tally.drop("too_long")
                return
            document = document[: limit * self.width - len(kept_ending)] + kept_ending
            mask = mask and mask[:limit]
        if not document and not self.recipe.keep_empty:
            self.tally.drop("empty")
        elif mask is not None and 1 not in mask[1:] and self.recipe.has_token_output:  # nothing predicts the first
            self.tally.drop("no_trainable_tokens")
        else:
            if overlong:
                self.tally.truncated += 1
            elif limit and len(document) == limit * self.width:
                self.tally.full_lines.append(line)
            if mask is not None:
                self.masks[len(self.documents)] = mask
            self.documents.append(document + after)
            self.lines.append(line)

    def chunk(self, engine: str, ids: NDArray[np.uint64]) -> Chunk:
        dtype = self.recipe.dtype
        if self._joined:
            chunk = chunk_of_payload(*self._joined, [], dtype, engine, self.tally, self.lines, ids)
        else:
            chunk = build_chunk(self.documents, self._all_masks(), dtype, engine, self.tally, self.lines, ids)
        return with_computed(chunk, self.recipe.columns)

    def _all_masks(self) -> list[bytes] | None:
        if not self.masks:
            return None
        return [self.masks.get(n) or b"\1" * (len(document) // self.width) for n, document in enumerate(self.documents)]

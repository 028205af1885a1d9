"""The workers' part of `dedup: near`: a filter that drops nothing, and whose cached answer is a chunk's signatures."""

from collections.abc import Iterator

import numpy as np

from tokenblend.arrays import Table
from tokenblend.documents.kinds import renderer_for
from tokenblend.documents.kinds.kind import Parts
from tokenblend.documents.tokenizer.engines import TokenizerFiles, decoder_for
from tokenblend.errors import TransientError
from tokenblend.fs.folder import Folder
from tokenblend.fs.spill import batched
from tokenblend.hashing import checksum, key_of
from tokenblend.selection.filters.filter import Answer, Records, TextFilter, pack_lines, unpack_lines
from tokenblend.selection.near.signatures import SIGNATURE, SIGNATURE_VERSION, signatures_of
from tokenblend.sources.record_lines import blocks_of
from tokenblend.sources.segments import TokenRows
from tokenblend.store.chunks import ChunkIndex, Tally
from tokenblend.store.options import Recipe

_DOCUMENTS_AT_ONCE = 256


class _Signatures(Answer):
    packed_lines: bytes
    packed: bytes


class Signer(TextFilter, frozen=True):
    reason = "near_duplicate"
    answer_type = _Signatures
    packed_common: bytes
    """The sorted shingles that many documents of the source have."""

    def key(self) -> str:
        return key_of(self.reason, SIGNATURE_VERSION, checksum(self.packed_common))

    def examine(self, records: Records, recipe: Recipe) -> Answer:
        lines, packed, common = list[int](), [], np.frombuffer(self.packed_common, "<u8")
        for batch in batched(parts_by_line(records, recipe), _DOCUMENTS_AT_ONCE):
            lines += (line for line, _ in batch)
            packed.append(signatures_of([parts for _, parts in batch], common).tobytes())
        return _Signatures(b"", pack_lines(lines), b"".join(packed))

    def signatures(self, filter_cache: Folder, chunk_key: str, index: ChunkIndex) -> Table:
        """Read those of a chunk that this run has fetched, one for each document."""
        answer = self.cache(filter_cache, chunk_key).read()
        if answer is None:
            raise TransientError(f"The signatures of a chunk have been deleted from {filter_cache.url}. Run again.")
        signatures = np.frombuffer(answer.packed, SIGNATURE)[
            unpack_lines(answer.packed_lines).searchsorted(index.lines)
        ]
        signatures["id"] = index.text_hashes
        return signatures


def parts_by_line(records: Records, recipe: Recipe) -> Iterator[tuple[int, Parts]]:
    """Yield what each record says. Token shards are decoded, so that they can be compared with text."""
    if isinstance(records, TokenRows):
        decode = decoder_for(recipe.engine, TokenizerFiles.at(recipe.tokenizer_folder))
        for line, (start, end) in enumerate(zip(records.starts.tolist(), records.ends.tolist(), strict=True)):
            yield line, Parts(answer=decode(records.ids[start:end].tolist()))
        return
    for lines_before, block in blocks_of(records):
        renderer = renderer_for(recipe, Tally())
        if texts := renderer.texts_at_once(block):
            yield from enumerate((Parts(answer=text) for text in texts), lines_before)
        else:
            yield from ((lines_before + rendered.line, rendered.parts()) for rendered in renderer.render_all(block))

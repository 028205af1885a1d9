"""Writes and reads llmq's BIN.TOK files, version 2.

BIN.TOK\\n, then int32: version, bytes per token, token count, vocabulary size, has masks; zeros up to byte 1024
the int32 tokens; then, if masked, a bit per token, lowest first. Bit i covers the *target* of input i: token i + 1.
"""

import glob
import shlex
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from tokenblend.errors import DataError
from tokenblend.export.batches import Batch, Export, Rows, Vocabulary, row_each
from tokenblend.export.formats.advice import Obstacle, Problem, c_glob_text, first_smaller
from tokenblend.export.formats.format import ExportFormat, PublishedExport, Size, least_kept_share
from tokenblend.export.sharding import ShardExtent, ShardRule, own_tokens
from tokenblend.fs.checksums import sum_of_stream
from tokenblend.spec.outputs import LlmqOutput, Trainer
from tokenblend.store.columns import LOSS_MASK
from tokenblend.store.exports import Shard
from tokenblend.store.manifest import SourceRecord
from tokenblend.store.prefixes import Document

MAGIC = b"BIN.TOK\n"

_HEADER = struct.Struct("<8s5i")

_HEADER_BYTES = 1024

_MOST_TOKENS = 2**31 - 2**25

_READ_TOKENS = 1 << 20

_PYTHON = "llmq_python"
"""The entry of scripts/train.py, beside that of the C++ trainer."""


class Llmq(ExportFormat[LlmqOutput]):
    suffix = ".bin"
    columns = (LOSS_MASK,)

    def shard_rule(self, split: str) -> ShardRule:
        row_tokens = self.options.pad_to
        tokens = self.options.shard_tokens if split == "train" else _MOST_TOKENS
        if row_tokens:
            tokens = max(tokens // row_tokens, 1) * row_tokens
        return ShardRule(tokens, splits_documents=True, row_tokens=row_tokens)

    def longest_document(self) -> int | None:
        return self.options.pad_to

    def layout(self, export: Export, extent: ShardExtent, batches: Iterable[Batch]) -> Iterator[Rows]:
        for batch in batches:
            if self.options.pad_to:
                batch = batch.padded(np.full(len(batch), self.options.pad_to), export.vocabulary.pad_id)
            yield row_each(batch)

    def closing_tokens(self) -> int:
        """The loader reaches a padded row only if one more token follows it."""
        return 1 if self.options.pad_to else 0

    def write(self, export: Export, extent: ShardExtent, rows: Iterable[Rows]) -> Shard:
        if extent.number and export.split != "train":
            raise DataError("The validation set is over the 2^31 tokens that llmq's eval.bin can hold. Hold out less.")
        name = f"train-{extent.number:03d}.bin" if export.split == "train" else "eval.bin"
        masked = export.masked or bool(self.options.pad_to)
        closing = self.closing_tokens()
        tokens = extent.tokens + closing
        mask_bytes, spare_bits = [], np.empty(0, np.uint8)
        with export.folder.writing(name) as file:
            file.write(_HEADER.pack(MAGIC, 2, 4, tokens, export.vocabulary.size, masked).ljust(_HEADER_BYTES, b"\0"))
            for (batch, _), own in own_tokens(extent, rows):
                file.write(batch.ids[own].astype("<i4", copy=False).data)
                if masked:
                    bits = np.concatenate([spare_bits, batch.target_mask()[own]])
                    whole_bytes, spare_bits = np.split(bits, [len(bits) // 8 * 8])
                    mask_bytes.append(np.packbits(whole_bytes, bitorder="little").data)
            file.write(np.full(closing, export.vocabulary.pad_id, "<i4").data)
            file.writelines(mask_bytes)
            file.write(np.packbits(np.append(spare_bits, np.zeros(closing, np.uint8)), bitorder="little").data)
            return Shard(name, export.split, tokens, sum_of_stream(file))

    def size(self, vocabulary: Vocabulary, source: SourceRecord) -> Size:
        if not self.options.pad_to:
            return Size(4 * source.supplied_tokens, 4 * source.supplied_tokens)
        # The histogram's first bin has the documents of one token, which rows do not take.
        rows = sum(sum(part.length_histogram[1:]) for part in source.train)
        epoch_bytes = 4 * max(self.options.pad_to * rows, source.counts.tokens)
        epochs = source.supplied_tokens / source.counts.tokens
        return Size(epoch_bytes * int(epochs) * least_kept_share(source), epoch_bytes * epochs)

    @classmethod
    def recognizes(cls, name: str, file: IO[bytes]) -> bool:
        return file.read(len(MAGIC)) == MAGIC

    @staticmethod
    def read(path: str, file: IO[bytes], size_bytes: int) -> tuple[int, Iterator[Document]]:
        """Give the token count and the tokens in stretches, with the mask moved back onto the trained tokens."""
        head = file.read(_HEADER_BYTES)
        if len(head) < _HEADER_BYTES or not head.startswith(MAGIC):
            raise DataError(f"{path} is not an llmq file: it lacks a 1024-byte header that starts with BIN.TOK.")
        _, version, token_bytes, tokens, _, has_masks = _HEADER.unpack_from(head)
        masked = version == 2 and has_masks == 1
        if version not in (1, 2) or token_bytes != 4 or tokens < 0:
            raise DataError(
                f"{path} has version {version}, {token_bytes} bytes per token and {tokens} tokens: it is damaged."
            )
        mask_bytes = (tokens + 7) // 8 if masked else 0
        expected = _HEADER_BYTES + 4 * tokens + mask_bytes
        if size_bytes != expected:
            raise DataError(
                f"{path} has {size_bytes:,} bytes where its header implies {expected:,}. It is cut off or damaged."
            )

        def stretches() -> Iterator[Document]:
            carried = np.zeros(1, np.uint8)
            for start in range(0, tokens, _READ_TOKENS):
                count, mask = min(_READ_TOKENS, tokens - start), None
                if masked:
                    file.seek(_HEADER_BYTES + 4 * tokens + start // 8)
                    packed = np.frombuffer(file.read((count + 7) // 8), np.uint8)
                    bits = np.unpackbits(packed, count=count, bitorder="little")
                    mask, carried = np.concatenate([carried, bits[:-1]]), bits[-1:]
                file.seek(_HEADER_BYTES + 4 * start)
                yield Document(np.frombuffer(file.read(4 * count), "<i4"), mask)

        return tokens, stretches()

    def trainer_arguments(self, export: PublishedExport) -> str:
        folder = c_glob_text(f"{export.version}/llmq")
        return self._flags(lambda flag, name: shlex.quote(f"{flag}={folder}/{name}"))

    def other_arguments(self, export: PublishedExport) -> dict[str, str]:
        """scripts/train.py takes only patterns that are relative to where it is started."""
        folder = shlex.quote(glob.escape(f"{export.version}/llmq"))
        lines = [
            "# In scripts/train.py, replace `batches < eval_loader.num_chunks` with `eval_loader.has_next()`.",
            "# Otherwise its last evaluation reads past the end of any file, before the model is saved.",
            self._flags(lambda flag, name: f'{flag}="$(realpath -ms --relative-to=. {folder})/{name}"'),
        ]
        return {_PYTHON: "\n".join(lines)}

    def _flags(self, spell: Callable[[str, str], str]) -> str:
        length = [f"--seq-len={self.options.pad_to}"] if self.options.pad_to else []
        return " ".join([spell("--train-file", "train-*.bin"), spell("--eval-file", "eval.bin"), *length])

    def problems(self, trainer: Trainer, shards: list[Shard]) -> Iterator[Problem]:
        length = trainer.seq_length or self.options.pad_to or 1024
        if self.options.pad_to and self.options.pad_to != length:
            yield Obstacle(
                f"llmq would cut rows of {self.options.pad_to:,} tokens every {length:,}. Make `pad_to` equal "
                "`trainer.seq_length`."
            )
        # The loader never serves a file's last chunk. That is one sequence, or in scripts/train.py a whole batch.
        batch = trainer.world_size * trainer.batch_size
        readers = (("llmq", batch + 1, ()), ("llmq's scripts/train.py", 2 * batch, (_PYTHON,)))
        for split, fix in (("train", "the budget or `shard_tokens`"), ("valid", "`validation`")):
            for reader, sequences, entries in readers:
                needed = sequences * length + 1
                if small := first_smaller(shards, split, needed):
                    reason = (
                        f"{reader} cannot load {small.name}: it has {small.tokens:,} tokens and needs {needed:,}. "
                        f"Raise {fix}."
                    )
                    is_known = trainer.seq_length or self.options.pad_to
                    yield Obstacle(reason, entries) if is_known else f"With sequences of 1,024 tokens, {reason}"
                    break
        if not any(shard.split == "valid" for shard in shards):
            yield Obstacle("llmq needs a validation file, and there is none. Add `validation`.", (self.name, _PYTHON))


FORMAT = Llmq

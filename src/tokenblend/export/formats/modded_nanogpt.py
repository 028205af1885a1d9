"""The lines that give llm.c's shards to modded-nanogpt, whose train_gpt.py takes no flags.

Its loader finds documents by their delimiter, and its sizes are tuned to FineWeb. The constants are those of f411b3d3.
"""

import math
from collections.abc import Iterator

import numpy as np

from tokenblend.export.formats.advice import withheld
from tokenblend.export.formats.format import PublishedExport
from tokenblend.store.columns import Values
from tokenblend.store.exports import Shard, Spacing

_LONGEST_TOKENS = 896
"""What it reads of a document in the first third of a run. It skips the rest."""
_MICRO_BATCHES = 8
"""In a step, on any number of GPUs."""
_MICRO_BATCH_TOKENS = (16_384, 32_768, 49_152)
"""In each third of the scheduled steps. The extension steps have the last size."""
_SCHEDULED_STEPS, _EXTENSION_STEPS = 1270, 15
_VALID_TOKENS, _VALID_BATCH_TOKENS = 10_485_760, 2_097_152
_WARM_UP_STEPS = 14
"""On 8 GPUs each takes a whole validation batch, and never starts the file again."""
_GPT2_VOCABULARY_SIZE = 50_257


class SpacingCounter:
    """Measures a shard's `Spacing` as its ids are written. A conversation may have delimiters within it too."""

    def __init__(self, delimiter_id: int) -> None:
        self.spacing = Spacing(delimiter_id, 0, 0)
        self._recent = np.empty(0, np.int64)  # where delimiters were, counted back from the next id
        self._open_tokens = 0

    def add(self, ids: Values) -> None:
        spacing, window = self.spacing, _MICRO_BATCH_TOKENS[0]
        found = np.flatnonzero(ids == spacing.delimiter_id)
        lengths = np.diff(found, prepend=-self._open_tokens, append=len(ids))
        spacing.longest_tokens = max(spacing.longest_tokens, int(lengths.max()))
        starts = np.concatenate([self._recent, found])
        within = np.searchsorted(starts, starts + window, "right") - np.arange(len(starts))
        spacing.most_documents = max(spacing.most_documents, int(within.max(initial=0)))
        self._recent, self._open_tokens = starts[starts >= len(ids) - window] - len(ids), int(lengths[-1])


def modded_nanogpt_lines(export: PublishedExport, patterns: list[str]) -> str:
    """`patterns` are the globs of the training and validation shards."""
    spacings = [shard.spacing for shard in export.record.shards if shard.spacing]
    if len(spacings) < len(export.record.shards):
        return withheld("An earlier release wrote these shards without measuring them. Give `llmc` another `name`.")
    valid_tokens, steps = sum(shard.tokens for shard in export.shards("valid")), _steps_within(export.shards("train"))
    if reasons := list(_obstacles(export.shards("train"), valid_tokens, steps)):
        return withheld(*reasons)
    lines = [
        "# In train_gpt.py, put these lines after `args = Hyperparameters()`.",
        f"args.train_files = {patterns[0]!r}",
        f"args.val_files = {patterns[1]!r}",
    ]
    if steps < _SCHEDULED_STEPS:
        lines.append(f"args.num_scheduled_iterations = {steps}  # it makes one pass, and fails if the data runs out")
    valid_batch_tokens = _VALID_BATCH_TOKENS
    if valid_tokens <= _WARM_UP_STEPS * valid_batch_tokens + 1:
        valid_batch_tokens //= 4
        lines.append(f"args.val_batch_size = {valid_batch_tokens}  # or its warm-up runs out of validation data")
    most = max(spacing.most_documents for spacing in spacings)
    tables = {
        tokens: math.ceil((most * (tokens // _MICRO_BATCH_TOKENS[0]) + 1) / 32) * 32
        for tokens in (*_MICRO_BATCH_TOKENS, valid_batch_tokens // _MICRO_BATCHES)
    }
    lines.append(f"TRAIN_MAX_NUM_DOCS = {tables}  # room for the documents of a batch")
    lines.append(f"BOS_ID = {spacings[0].delimiter_id}")
    if export.tokenizer.vocabulary_size != _GPT2_VOCABULARY_SIZE:
        lines.append("# Its model is written for GPT-2's tokenizer: also change `vocab_size` and `build_prefix_table`.")
    return "\n".join(lines)


def _obstacles(train: list[Shard], valid_tokens: int, steps: int) -> Iterator[str]:
    longest = max(shard.spacing.longest_tokens for shard in train if shard.spacing)
    if longest > _LONGEST_TOKENS:
        yield (
            f"It skips what follows a document's first {_LONGEST_TOKENS} tokens, which would change the mix: one has "
            f"{longest:,}. Add `max_document_tokens: {_LONGEST_TOKENS - 1}` and `overlong: split`."
        )
    if len(train) < 2:
        yield "It needs two or more training shards, and there is one. Lower `llmc.shard_tokens`."
    if steps < len(_MICRO_BATCH_TOKENS):
        yield (
            "Its shortest run takes about 8M tokens, and it skips up to 400,000 at the end of each shard. Raise the "
            "budget or `llmc.shard_tokens`."
        )
    if valid_tokens <= _VALID_TOKENS + 1:
        yield (
            f"It needs over {_VALID_TOKENS + 1:,} validation tokens, and there are {valid_tokens:,}. "
            "Raise `validation`."
        )


def _steps_within(train: list[Shard]) -> int:
    """Count the scheduled steps that are sure to fit. A micro batch skips the rest of its last document."""
    costs = [_MICRO_BATCHES * (tokens + _LONGEST_TOKENS) for tokens in _MICRO_BATCH_TOKENS]
    tokens = sum(max(shard.tokens - _LONGEST_TOKENS - costs[-1], 0) for shard in train)
    return (tokens - _EXTENSION_STEPS * costs[-1]) * len(costs) // sum(costs)

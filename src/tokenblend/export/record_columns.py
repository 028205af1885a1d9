"""What a document is as a record, and which sources' records can share a file."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

from tokenblend.documents.kinds import RECORD_KINDS, renderer_for
from tokenblend.documents.kinds.kind import Record, RenderedText
from tokenblend.documents.records import read_records, split_lines
from tokenblend.errors import BlendFileError, DataError, TokenblendError
from tokenblend.hashing import key_of
from tokenblend.selection.source import ResolvedSource
from tokenblend.sources.read_loop import read_segments
from tokenblend.sources.record_lines import blocks_of
from tokenblend.sources.segments import TokenRows
from tokenblend.spec.outputs import RecordsOutput
from tokenblend.store.chunks import Tally
from tokenblend.store.gathered import GATHER_VERSION, Shape
from tokenblend.store.options import Recipe

Columns = dict[str, Any]
BESIDE_MESSAGES = ("tools", "chat_template_kwargs")
"""The standard columns that only some conversations have."""
PAIR = ("prompt", "completion")
NOTES = {
    "untrained_turns": (
        "a turn is not to be trained on. It has `weight: 0` in the `records` output, which TRL does not read. The `hf` "
        "output carries the mask."
    ),
    "earlier_answers": "there are several answers, and ModelOpt trains only on the last.",
    "outer_spaces": "the prompt or the answer has a space at one end, which ModelOpt strips.",
}
"""What follows "in N records" in a warning."""
_SAMPLED_LINES = 100


class RecordRule(msgspec.Struct, frozen=True):
    """How a source's documents become records, beyond its recipe."""

    layout: str
    fields: tuple[str, ...]
    joins_pairs: bool
    """Whether other sources have whole texts or conversations, which a prompt and its response then become too."""

    @classmethod
    def of(
        cls, options: RecordsOutput, source: ResolvedSource, all_sources: Collection[ResolvedSource]
    ) -> "RecordRule":
        has_wholes = any(RECORD_KINDS[other.recipe.kind].has_plain_texts for other in all_sources)
        kept = dict.fromkeys(field for other in all_sources for field in other.source.kept_fields)
        fields = options.fields if "fields" in options.model_fields_set else kept
        return cls(options.layout, tuple(fields), has_wholes and source.recipe.kind == "pair")


class ColumnMaker:
    """Gives the standard columns of one source's records, and counts what a run should warn of."""

    def __init__(self, recipe: Recipe, rule: RecordRule) -> None:
        self._recipe, self._rule, self.notes = recipe, rule, Counter[str]()
        # ModelOpt has to be told where the answer is, whatever the blend trains on.
        self._renderer = renderer_for(msgspec.structs.replace(recipe, loss_mask=True), Tally())

    def columns(self, line: int, record: Record) -> Columns:
        columns = self._renderer.columns(line, record)
        if "completion" not in columns and "messages" not in columns:
            return columns
        parts, is_chat = shape_of(columns)
        if self._rule.layout == "modelopt" and parts in (PAIR, ("messages",)) and is_chat:
            return self._as_input_and_output(*self._last_answer_apart(self._renderer.render(line, record)))
        # In one text, the prompt would be trained on.
        if self._rule.joins_pairs and (is_chat or not self._recipe.loss_mask):
            columns = _joined(columns) if is_chat else {"text": columns["prompt"] + columns["completion"]}
        elif self._rule.layout == "modelopt" and parts == PAIR:
            return self._as_input_and_output(columns["prompt"], columns["completion"])
        if is_chat and any("weight" in turn for turn in columns.get("messages") or columns.get("completion") or ()):
            self.notes["untrained_turns"] += 1
        return columns

    def _last_answer_apart(self, rendered: RenderedText) -> tuple[str, str]:
        """Leave out the BOS and the EOS, which ModelOpt adds."""
        text, spans, special = rendered.text, rendered.trained or [(0, len(rendered.text))], self._recipe.chat.variables
        if len(spans) > 1:
            self.notes["earlier_answers"] += 1
        start, end = spans[-1]
        bos = special.get("bos_token", "") if self._recipe.prefix_ids else ""
        return text[:start].removeprefix(bos), text[start:end].removesuffix(special.get("eos_token", ""))

    def _as_input_and_output(self, prompt: str, answer: str) -> Columns:
        if (prompt.strip(" "), answer.strip(" ")) != (prompt, answer):
            self.notes["outer_spaces"] += 1
        return {"input": prompt, "output": answer}


def _joined(pair: Columns) -> Columns:
    asked = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in pair["prompt"]]
    return {"messages": asked + pair["completion"]} | {name: pair[name] for name in BESIDE_MESSAGES if name in pair}


def shape_of(columns: Columns) -> Shape:
    parts = tuple(name for name in columns if name not in BESIDE_MESSAGES)
    return Shape(parts, isinstance(columns[parts[0]], list))


def sampled_shapes(source: ResolvedSource, rule: RecordRule) -> set[Shape]:
    """Look at a source's first records, so that a blend is refused before any work."""
    if source.recipe.shard_format:
        raise BlendFileError(
            f"{source.source.name}: the `records` output needs text, and token shards hold none. Use their text, or "
            "remove the output."
        )
    file = source.listing.files[0]
    key = key_of(GATHER_VERSION, source.reading_key, rule.layout, rule.joins_pairs, file.origin, file.full_stamp)
    memo = source.store.memo("record-shapes", key, _Sample)
    with contextlib.suppress(TokenblendError, OSError):  # the source's own step reports it
        shapes = memo.read_or_make(functools.partial(_sample, source, rule)).shapes
        return set() if source.source.entry.where and len(shapes) > 1 else shapes  # it may choose between them
    return set()


class _Sample(msgspec.Struct):
    shapes: set[Shape]


def _sample(source: ResolvedSource, rule: RecordRule) -> _Sample:
    with read_segments(source.listing.files[0], source.reading) as segments:
        segment = next(segments, None)
        data = segment.load_bounded() if segment else b""
        assert not isinstance(data, TokenRows)
        head = b"\n".join([*split_lines(next(blocks_of(data))[1])[:_SAMPLED_LINES], b""])
    records, maker = read_records(head, source.recipe, Tally()), ColumnMaker(source.recipe, rule)
    lines = (rendered.line for rendered in renderer_for(source.recipe, Tally()).render_all(head))
    return _Sample({shape_of(maker.columns(line, records[line])) for line in lines})


def refuse_unlike_records(shapes: Mapping[str, Iterable[Shape]], layout: str) -> None:
    """Stop unless the sources, by name, have one shape between them, and the layout has a place for it."""
    first_with = {shape: name for name in reversed(list(shapes)) for shape in sorted(shapes[name])}
    for shape, name in first_with.items():
        if layout == "modelopt" and shape.parts not in (("text",), ("input", "output")):
            raise DataError(
                f"{name} has {shape.describe()}, and ModelOpt reads only texts, or prompts with their responses. "
                "Remove `layout: modelopt`."
            )
    if len(first_with) < 2:
        return
    found = "; ".join(f"{name} has {shape.describe()}" for shape, name in reversed(first_with.items()))
    raise DataError(f"These records cannot share a file: {found}. {_how_to_share(first_with)}")


def _how_to_share(first_with: Mapping[Shape, str]) -> str:
    parts = {shape.parts for shape in first_with}
    plain = next((name for shape, name in first_with.items() if len(shape.parts) > 1 and not shape.is_chat), None)
    if len(parts) == 1 or parts == {("messages",), PAIR}:
        name = next(name for shape, name in first_with.items() if not shape.is_chat)
        return f"To make messages of the texts, add to {name}:\n  prompt_format: chat"
    if plain and parts in ({("text",), PAIR}, {("text",), ("input", "output")}):
        return f"To write a prompt and its response as one text, add to {plain}:\n  loss_mask: false"
    return "A trainer reads one kind, so give each a blend of its own."

"""Finds where each message's words went in a rendering.

The conversation is rendered once more, with numbered marks around every piece of its text. Without the marks that
gives the same text, so they show where the pieces are, whatever they say and however the template escapes them.
"""

import functools
import itertools
import re
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any, NamedTuple

from tokenblend.documents.chat.dialect import is_parts
from tokenblend.documents.chat.messages import Message
from tokenblend.documents.chat.template import Span, Template
from tokenblend.documents.records import BadRecordError

TEXT, REASONING, CALL, ARGUMENT = "text", "reasoning", "call", "argument"

_MOST_SHAPES, _MOST_GAP_CHARS = 128, 8192

_WORD = re.compile(r"\w")


class Piece(NamedTuple):
    message: int
    kind: str
    text: str


Placed = tuple[int, int, Piece]

Gaps = dict[object, tuple[str, ...]]
"""What the template wrote after each piece, by the roles and pieces of a conversation."""


@dataclass(slots=True)
class Trace:
    placed: list[Placed]
    """Start, end and piece, in the order of the rendering."""
    lost: list[Piece]
    generated: list[Span]
    """What the template marks with {% generation %}."""


@functools.lru_cache(maxsize=16)
def _tag_pattern(tags: frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted(tags | {"<think>", "</think>"}, key=lambda tag: (-len(tag), tag))
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


class _Marker:
    """Puts marks around pieces. They leave white space and tags outside, so the template trims and splits as usual."""

    def __init__(self, sign: str, tags: re.Pattern[str], marks_empty: bool) -> None:
        self.sign, self.tags, self.marks_empty = sign, tags, marks_empty
        self.pieces: list[Piece] = []

    def messages(self, messages: list[Message], share_marks: bool) -> list[Message]:
        if not share_marks:
            return [self._message(message, number) for number, message in enumerate(messages)]
        known: dict[object, Message] = {}  # some templates find the last question by comparing messages
        keys = [number if one["role"] == "assistant" else repr(one) for number, one in enumerate(messages)]
        for number, key in enumerate(keys):
            known[key] = known.get(key) or self._message(messages[number], number)
        return [known[key] for key in keys]

    def _message(self, message: Message, number: int) -> Message:
        marked, before = dict(message), len(self.pieces)
        if len(message) > 2 and isinstance(reasoning := message.get("reasoning_content"), str):
            marked["reasoning_content"] = self._text(reasoning, number, REASONING)
            marked |= {"thinking": marked["reasoning_content"]} if message.get("thinking") == reasoning else {}
            before = len(self.pieces)
        content = message.get("content")
        if type(content) is str:
            marked["content"] = self._text(content, number, TEXT)
        elif content and is_parts(content):
            marked["content"] = [part | {"text": self._value(part["text"], number, TEXT)} for part in content]
        elif content:
            marked["content"] = self._value(content, number, TEXT)
        if isinstance(calls := message.get("tool_calls"), list) and calls:
            marked["tool_calls"] = [self._call(call, number) for call in calls]
        elif len(self.pieces) == before and self.marks_empty and type(content) is str:
            marked["content"] = self._mark("", number, TEXT) + content
        return marked

    def _call(self, call: Any, number: int) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": self._call(call["function"], number)}
        kinds = (("name", CALL), ("arguments", ARGUMENT))
        return call | {key: self._value(call[key], number, kind) for key, kind in kinds if key in call}

    def _value(self, value: Any, number: int, kind: str) -> Any:
        if isinstance(value, str):
            return self._text(value, number, kind)
        if isinstance(value, dict):
            return {key: item if key == "type" else self._value(item, number, kind) for key, item in value.items()}
        return [self._value(item, number, kind) for item in value] if isinstance(value, list) else value

    def _text(self, text: str, number: int, kind: str) -> str:
        if not self.tags.search(text):
            return self._trimmed(text, number, kind)
        stretches = self.tags.split(text)
        thoughts = len(stretches) - stretches[::-1].index("</think>") if "</think>" in stretches else 0
        for at in range(0, len(stretches), 2):
            stretches[at] = self._trimmed(stretches[at], number, REASONING if at < thoughts and kind == TEXT else kind)
        return "".join(stretches)

    def _trimmed(self, text: str, number: int, kind: str) -> str:
        if not (core := text.strip()):
            return text
        marked = self._mark(core, number, kind)
        return marked if len(core) == len(text) else text.replace(core, marked, 1)

    def _mark(self, text: str, number: int, kind: str) -> str:
        self.pieces.append(Piece(number, kind, text))
        return f"{self.sign}{len(self.pieces)};{text}{self.sign};"


def trace(template: Template, messages: list[Message], tools: Any, text: str, known: Gaps) -> Trace:
    """Trace `text`, which is the rendering of `messages`. `known` is kept from call to call, for one template."""
    # Plain punctuation passes through JSON, escaping and changes of case.
    sign = "`^~" if "`^~" not in text else next(one for n in itertools.count() if (one := f"`^{n}~") not in text)
    closest = None
    for is_first in (True, False):
        marker = _Marker(sign, _tag_pattern(template.sought_tags), marks_empty=is_first)
        try:
            marked = marker.messages(messages, share_marks=not is_first)
            shape = (*[one["role"] for one in messages], *[piece[:2] for piece in marker.pieces])
            if is_first and (placed := _by_known_gaps(known.get(shape, ()), marker.pieces, text)):
                return Trace(placed, [], [])
            rendering = template.render(marked, tools, marks=(f"{sign}(;", f"{sign});"))
        except (BadRecordError, RecursionError):
            continue
        bare, placed, generated = _unmark(rendering, sign, marker.pieces)
        if bare == text:
            if is_first and not generated and [one[2] for one in placed] == marker.pieces:
                _remember(known, shape, placed, text)
            return Trace(placed, _lost(marker.pieces, placed, text), generated)
        whole = {id(one[2]): one for one in placed}
        numbers = map(int, re.findall(rf"{re.escape(sign)}(\d+);", rendering))  # a piece may have lost its end mark
        begun = [marker.pieces[number - 1] for number in numbers if 0 < number <= len(marker.pieces)]
        closest = bare, [whole.get(id(piece), (0, 0, piece)) for piece in begun], marker.pieces
    # The template depends on what the messages say, so the marks only tell the order of the pieces.
    bare, placed, pieces = closest or ("", [(0, 0, piece) for piece in marker.pieces], marker.pieces)
    placed = _find_in_order(bare, placed, text)
    return Trace(placed, _lost(pieces, placed, text), [])


def _remember(known: Gaps, shape: object, placed: list[Placed], text: str) -> None:
    starts = [*(start for start, _, _ in placed[1:]), len(text)]
    gaps = tuple(text[one[1] : start].strip() for one, start in zip(placed, starts, strict=False))
    if len(known) >= _MOST_SHAPES:
        known.clear()
    if sum(map(len, gaps)) <= _MOST_GAP_CHARS and all(piece.text for _, _, piece in placed):
        known[shape] = gaps


def _by_known_gaps(gaps: tuple[str, ...], pieces: list[Piece], text: str) -> list[Placed] | None:
    """Place the pieces with no second rendering, if the text has them between the same gaps as an earlier one.

    It works from the end, since what precedes the first piece, such as tool definitions, may differ.
    """
    placed, start = [], len(text)
    for piece, gap in zip(reversed(pieces), reversed(gaps), strict=False):
        end = _before_space(text, start)
        if not piece.text or not text.endswith(gap, 0, end):
            return None
        end, spelled = _before_space(text, end - len(gap)), piece.text
        end = _before_escaped_space(text, end) if piece.kind == ARGUMENT else end
        if piece.kind == ARGUMENT and text.endswith(escaped := encode_basestring(spelled)[1:-1], 0, end):
            spelled = escaped
        elif not text.endswith(spelled, 0, end):
            return None
        placed.append((start := end - len(spelled), end, piece))
        start = _before_escaped_space(text, start) if piece.kind == ARGUMENT else start
    return placed[::-1]


def _before_space(text: str, end: int) -> int:
    while end and text[end - 1].isspace():
        end -= 1
    return end


def _before_escaped_space(text: str, end: int) -> int:
    """Step back over the white space around an argument, which JSON spells out."""
    while text.endswith(("\\n", "\\t"), 0, end := _before_space(text, end)):
        end -= 2
    return end


def _unmark(rendering: str, sign: str, pieces: list[Piece]) -> tuple[str, list[Placed], list[Span]]:
    first, *rest = rendering.split(sign)
    stretches, position, opened, start, generation_start = [first], len(first), "", 0, 0
    placed: list[Placed] = []
    generated: list[Span] = []
    for stretch in rest:
        label, _, stretch = stretch.partition(";")
        if not label:
            if opened.isdecimal() and 0 < int(opened) <= len(pieces):
                placed.append((start, position, pieces[int(opened) - 1]))
            opened = ""
        elif label == "(":
            generation_start = position
        elif label == ")":
            generated.append((generation_start, position))
        else:
            opened, start = label, position
        stretches.append(stretch)
        position += len(stretch)
    return "".join(stretches), placed, generated


def _find_in_order(bare: str, placed: list[Placed], text: str) -> list[Placed]:
    found: list[Placed] = []
    position = end_before = 0
    for start, end, piece in placed:
        lead, wanted, end_before = bare[max(end_before, start - 16) : start], bare[start:end] or piece.text, end
        at = text.find(lead + wanted, position)
        if (at := at + len(lead) if at >= 0 else text.find(wanted, position)) >= 0:
            found.append((at, position := at + len(wanted), piece))
    return found


def _lost(pieces: list[Piece], placed: list[Placed], text: str) -> list[Piece]:
    """List the pieces that are absent, or lack some of their words."""
    whole = {
        id(piece)
        for start, end, piece in placed
        if end - start >= len(piece.text) or len(_WORD.findall(text, start, end)) >= len(_WORD.findall(piece.text))
    }
    return [piece for piece in pieces if id(piece) not in whole and piece.text]

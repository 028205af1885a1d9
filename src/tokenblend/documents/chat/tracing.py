"""Finds where each message's words went in a rendering.

The conversation is rendered once more, with numbered marks around every fragment of its text. Without the marks that
gives the same text, so they show where the fragments are, whatever they say and however the template escapes them.
"""

import functools
import operator
import re
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any

import msgspec

from tokenblend.documents.chat.dialect import is_parts
from tokenblend.documents.chat.messages import Message
from tokenblend.documents.chat.template import Span, Template
from tokenblend.documents.records import BadRecordError

TEXT, REASONING, CALL, ARGUMENT = "text", "reasoning", "call", "argument"

_MOST_SHAPES, _MOST_GAP_CHARS = 128, 8192

_WORD = re.compile(r"\w")

_ROLE, _OWNER_AND_KIND = operator.itemgetter("role"), operator.attrgetter("message", "kind")


class Fragment(msgspec.Struct, frozen=True, gc=False):
    message: int
    kind: str
    text: str


Placed = tuple[int, int, Fragment]

Gaps = dict[object, tuple[str, ...]]
"""What the template wrote after each fragment, by the roles and fragments of a conversation."""


@dataclass(slots=True)
class Trace:
    placed: list[Placed]
    """Start, end and fragment, in the order of the rendering."""
    lost: list[Fragment]
    generated: list[Span]
    """What the template marks with {% generation %}."""


@functools.lru_cache(maxsize=16)
def _tag_pattern(tags: frozenset[str]) -> re.Pattern[str]:
    longest_first = sorted(tags | {"<think>", "</think>"}, key=lambda tag: (-len(tag), tag))
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


class _Marker:
    """Puts marks around fragments. White space and tags stay outside, so the template trims and splits as usual."""

    def __init__(self, sign: str, tags: re.Pattern[str], marks_empty: bool) -> None:
        self.sign, self.tags, self.marks_empty = sign, tags, marks_empty
        self.fragments: list[Fragment] = []

    def messages(self, messages: list[Message], share_marks: bool) -> list[Message]:
        if not share_marks:
            return [self._message(message, number) for number, message in enumerate(messages)]
        known: dict[object, Message] = {}  # some templates find the last question by comparing messages
        keys = [number if message["role"] == "assistant" else repr(message) for number, message in enumerate(messages)]
        for number, key in enumerate(keys):
            known[key] = known.get(key) or self._message(messages[number], number)
        return [known[key] for key in keys]

    def _message(self, message: Message, number: int) -> Message:
        marked, before = dict(message), len(self.fragments)
        reasoning = message.get("reasoning_content")
        if len(message) > 2 and isinstance(reasoning, str):
            marked["reasoning_content"] = self._text(reasoning, number, REASONING)
            if message.get("thinking") == reasoning:
                marked["thinking"] = marked["reasoning_content"]
            before = len(self.fragments)
        content = message.get("content")
        if type(content) is str:
            marked["content"] = self._text(content, number, TEXT)
        elif content and is_parts(content):
            marked["content"] = [part | {"text": self._value(part["text"], number, TEXT)} for part in content]
        elif content:
            marked["content"] = self._value(content, number, TEXT)
        calls = message.get("tool_calls")
        if calls and isinstance(calls, list):
            marked["tool_calls"] = [self._call(call, number) for call in calls]
        elif len(self.fragments) == before and self.marks_empty and type(content) is str:
            marked["content"] = self._mark("", number, TEXT) + content
        return marked

    def _call(self, call: Any, number: int) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": self._call(call["function"], number)}
        marked = dict(call)
        for key, kind in (("name", CALL), ("arguments", ARGUMENT)):
            if key in call:
                marked[key] = self._value(call[key], number, kind)
        return marked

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
        core = text.strip()
        if not core:
            return text
        start = text.index(core[0])
        return f"{text[:start]}{self._mark(core, number, kind)}{text[start + len(core) :]}"

    def _mark(self, text: str, number: int, kind: str) -> str:
        self.fragments.append(Fragment(number, kind, text))
        return f"{self.sign}{len(self.fragments)};{text}{self.sign};"


def trace(template: Template, messages: list[Message], tools: Any, text: str, known: Gaps) -> Trace:
    """Trace `text`, which is the rendering of `messages`. `known` is kept from call to call, for one template."""
    sign, closest = _unused_sign(text), None
    for is_first in (True, False):
        marker = _Marker(sign, _tag_pattern(template.sought_tags), marks_empty=is_first)
        try:
            marked = marker.messages(messages, share_marks=not is_first)
            shape = (*map(_ROLE, messages), *map(_OWNER_AND_KIND, marker.fragments))
            placed = _by_known_gaps(known.get(shape, ()), marker.fragments, text) if is_first else None
            if placed:
                return Trace(placed, [], [])
            rendering = template.render(marked, tools, marks=(f"{sign}(;", f"{sign});"))
        except (BadRecordError, RecursionError):
            continue
        bare, placed, generated = _unmark(rendering, sign, marker.fragments)
        if bare == text:
            if is_first and not generated and [fragment for _, _, fragment in placed] == marker.fragments:
                _remember(known, shape, placed, text)
            return Trace(placed, _lost(marker.fragments, placed, text), generated)
        whole = {id(fragment): (start, end, fragment) for start, end, fragment in placed}
        numbers = map(int, re.findall(rf"{re.escape(sign)}(\d+);", rendering))  # a fragment may have lost its end mark
        begun = [marker.fragments[number - 1] for number in numbers if 0 < number <= len(marker.fragments)]
        closest = bare, [whole.get(id(fragment), (0, 0, fragment)) for fragment in begun], marker.fragments
    # The template depends on what the messages say, so the marks only tell the order of the fragments.
    bare, placed, fragments = closest or ("", [(0, 0, fragment) for fragment in marker.fragments], marker.fragments)
    placed = _find_in_order(bare, placed, text)
    return Trace(placed, _lost(fragments, placed, text), [])


def _unused_sign(text: str) -> str:
    """Give what a mark starts with. Plain punctuation passes through JSON, escaping and changes of case."""
    sign, number = "`^~", 0
    while sign in text:
        sign = f"`^{number}~"
        number += 1
    return sign


def _remember(known: Gaps, shape: object, placed: list[Placed], text: str) -> None:
    starts = [*(start for start, _, _ in placed[1:]), len(text)]
    gaps = tuple(text[end:start].strip() for (_, end, _), start in zip(placed, starts, strict=False))
    if len(known) >= _MOST_SHAPES:
        known.clear()
    if sum(map(len, gaps)) <= _MOST_GAP_CHARS and all(fragment.text for _, _, fragment in placed):
        known[shape] = gaps


def _by_known_gaps(gaps: tuple[str, ...], fragments: list[Fragment], text: str) -> list[Placed] | None:
    """Place the fragments with no second rendering, if the text has them between the same gaps as an earlier one.

    It works from the end, since what precedes the first fragment, such as tool definitions, may differ.
    """
    placed, start = [], len(text)
    for fragment, gap in zip(reversed(fragments), reversed(gaps), strict=False):
        end = _before_space(text, start)
        if not fragment.text or not text.endswith(gap, 0, end):
            return None
        end, spelled = _before_space(text, end - len(gap)), fragment.text
        if fragment.kind == ARGUMENT:
            end = _before_escaped_space(text, end)
            escaped = encode_basestring(spelled)[1:-1]
            if text.endswith(escaped, 0, end):
                spelled = escaped
        if not text.endswith(spelled, 0, end):
            return None
        start = end - len(spelled)
        placed.append((start, end, fragment))
        if fragment.kind == ARGUMENT:
            start = _before_escaped_space(text, start)
    return placed[::-1]


def _before_space(text: str, end: int) -> int:
    while end and text[end - 1].isspace():
        end -= 1
    return end


def _before_escaped_space(text: str, end: int) -> int:
    """Step back over the white space around an argument, which JSON spells out."""
    end = _before_space(text, end)
    while text.endswith(("\\n", "\\t"), 0, end):
        end = _before_space(text, end - 2)
    return end


def _unmark(rendering: str, sign: str, fragments: list[Fragment]) -> tuple[str, list[Placed], list[Span]]:
    first, *rest = rendering.split(sign)
    stretches, position, opened, start, generation_start = [first], len(first), "", 0, 0
    placed: list[Placed] = []
    generated: list[Span] = []
    for stretch in rest:
        label, _, stretch = stretch.partition(";")
        if not label:
            if opened.isdecimal() and 0 < int(opened) <= len(fragments):
                placed.append((start, position, fragments[int(opened) - 1]))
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
    for start, end, fragment in placed:
        lead = bare[max(end_before, start - 16) : start]
        wanted = bare[start:end] or fragment.text
        end_before = end
        at = text.find(lead + wanted, position)
        at = at + len(lead) if at >= 0 else text.find(wanted, position)
        if at >= 0:
            position = at + len(wanted)
            found.append((at, position, fragment))
    return found


def _lost(fragments: list[Fragment], placed: list[Placed], text: str) -> list[Fragment]:
    """List the fragments that are absent, or lack some of their words."""
    whole = {
        id(fragment)
        for start, end, fragment in placed
        if end - start >= len(fragment.text)
        or len(_WORD.findall(text, start, end)) >= len(_WORD.findall(fragment.text))
    }
    return [fragment for fragment in fragments if id(fragment) not in whole and fragment.text]

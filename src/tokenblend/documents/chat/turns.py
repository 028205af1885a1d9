"""From where the assistant's words are in a rendering to its whole turns: from the header through the stop token.

Between the fragments of two messages lies only what the template wrote, so headers and stop tokens are looked for there
alone, and no span can hold another role's words.
"""

import bisect
import os
import re
from functools import cached_property
from typing import NamedTuple

from tokenblend.documents.chat.dialect import ANSWER, QUESTION, RESULT, Dialect, made_up_call
from tokenblend.documents.chat.messages import Message
from tokenblend.documents.chat.template import Span
from tokenblend.documents.chat.tracing import ARGUMENT, CALL, Placed, Trace
from tokenblend.documents.records import BadRecordError

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")

_NO_MASK = (
    "cannot find an assistant turn in the template's output; add {% generation %} to it, or set `loss_mask: false`"
)

_FOLLOW_UP = {"role": "user", "content": "@follow-up@"}


class _Opening(NamedTuple):
    header: str
    """What every assistant turn starts after."""
    prompt: str
    """The header and what the generation prompt adds to it, such as <think>. The model does not write that either."""


class _Ending(NamedTuple):
    stop: str
    trailer: str
    """A header that the template puts after every conversation."""
    closes_last: bool
    """GLM's turns end only with the header of the next."""


def shared_start(first: str, second: str) -> str:
    """Give what two texts start with, without half a tag: <think> and <tool_call> share nothing."""
    shared = os.path.commonprefix([first, second])
    return shared if shared in (first, second) else re.sub(r"<[^<>]*$|\[[^\[\]]*$", "", shared)


def _first_tag(text: str) -> str:
    match = _TAG.match(text.lstrip())
    return match[0] if match else ""


def _last_tag(text: str) -> str:
    tags = _TAG.findall(text)
    return tags[-1] if tags else text.strip()


class Turns:
    """What opens and closes an assistant turn under one template, learnt from made-up conversations."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def _after(self, messages: list[Message], word: str, until: str = "", prompt: bool = False) -> str | None:
        text = self._dialect.attempt(self._dialect.adapt(messages, "native"), prompt)
        _, found, rest = text.rpartition(word)
        if not found or until not in rest:
            return None
        return rest.partition(until)[0] if until else rest

    def _opening(self, before: list[Message], word: str) -> _Opening | None:
        answers = ([ANSWER], [ANSWER, _FOLLOW_UP], [ANSWER | {"reasoning_content": "@answer@"}])
        gaps = [self._after([*before, *answer], word, "@answer@") for answer in answers]
        header = gaps[0]
        if header is None:
            return None
        closing, prompt = self._after(before, word) or "", self._after(before, word, prompt=True) or ""
        prompts = prompt != closing
        if not prompts and header.startswith(closing) and len(_TAG.findall(closing)) > 1:
            # The template ends every conversation with the header, perhaps without its last newline.
            header = header[: len(header) - len(header[len(closing) :].lstrip())]
        for other in [*gaps[1:], prompt if prompts else None]:
            header = header if other is None else shared_start(header, other)
        # The question's own ending is left out where possible, since the template may put more after a question.
        own = shared_start(closing, header)
        if not header[len(own) :].strip():
            own = header[: header.rfind(_last_tag(header))] if own == header and _TAG.search(header) else ""
            own = _first_tag(header) if not prompts and len(_TAG.findall(header)) > 1 and word != "@result@" else own
            own = own if header.startswith(own) else ""
        # A space that ends a bare header is part of the next word's token, and so is trained on.
        header = header[len(own) :].rstrip(" ")
        return _Opening(header.lstrip() or header, (prompt[len(own) :].lstrip() if prompts else "") or header)

    @cached_property
    def _after_question(self) -> _Opening | None:
        return self._opening([QUESTION], "@question@")

    @cached_property
    def _after_result(self) -> _Opening | None:
        return self._opening([QUESTION, made_up_call({"x": "@argument@"}), RESULT], "@result@")

    @cached_property
    def _ending(self) -> _Ending:
        last = self._after([QUESTION, ANSWER], "@answer@") or ""
        gap = self._after([QUESTION, ANSWER, _FOLLOW_UP], "@answer@", "@follow-up@")
        header = self._after_question.header.strip() if self._after_question else ""
        trailer = header if header and last.rstrip().endswith(header) else ""
        last = last.rstrip().removesuffix(trailer)
        shared = last if gap is None else shared_start(last, gap)
        return _Ending(_last_tag(shared) or _first_tag(gap or ""), trailer, bool(last.strip()))

    @cached_property
    def _call_stop(self) -> str:
        asked, stop = [QUESTION, made_up_call({"x": "@argument@"})], self._ending.stop
        gap = self._after([*asked, RESULT], "@argument@", "@result@")
        if gap is None or (stop and stop in gap):
            return stop
        shared = shared_start(self._after(asked, "@argument@") or "", gap)
        next_header = "" if self._ending.closes_last else _first_tag(gap[len(shared) :])
        return next_header or _last_tag(shared)

    @property
    def missing_last_stop(self) -> str:
        """The stop token, if the template puts it after every turn but the last."""
        return "" if self._ending.closes_last else self._ending.stop

    def spans(self, messages: list[Message], untrained: set[int], text: str, trace: Trace) -> list[Span]:
        """Find the characters that are trained on."""
        placed = _without_echoes(trace.placed)
        spans = _generated_spans(trace.generated, placed, messages, untrained) if trace.generated else None
        if spans is not None:
            return spans
        spans, start, floor = [], -1, 0
        for at, (fragment_start, fragment_end, fragment) in enumerate(placed):
            if messages[fragment.message]["role"] != "assistant":
                floor = fragment_end
                continue
            if start < 0:
                role_before = messages[placed[at - 1][2].message]["role"] if at else "system"
                start = self._start(text, floor, fragment_start, role_before, fragment.kind == CALL)
            following = placed[at + 1] if at + 1 < len(placed) else None
            gap_end = following[0] if following else len(text)
            in_call = fragment.kind in (CALL, ARGUMENT)
            if following and following[2].message == fragment.message:
                # Gemma 4 prints a tool's result inside the message that called it.
                stop = self._call_stop if in_call else ""
                if not stop or stop == self._ending.stop or text.find(stop, fragment_end, gap_end) < 0:
                    continue
            if not following and fragment.message == len(messages) - 1:
                floor = max(fragment_end, len(text.rstrip().removesuffix(self._ending.trailer).rstrip()))
            else:
                goes_on = following is None or messages[following[2].message]["role"] == "assistant"
                floor = self._end(text, fragment_end, gap_end, "tool_calls" in messages[fragment.message], goes_on)
            if fragment.message not in untrained:
                spans.append((start, floor))
            start = -1
        return spans

    def _start(self, text: str, floor: int, first: int, role_before: str, is_call: bool) -> int:
        opening = self._after_question
        if opening is None:
            raise BadRecordError(_NO_MASK)
        at = text.rfind(opening.header, floor, first)
        if at < 0 and role_before != "user" and self._after_result and self._after_result.header:
            opening = self._after_result
            at = text.rfind(opening.header, floor, first)
        if at >= 0:
            return at + len(opening.prompt if text.startswith(opening.prompt, at, first) else opening.header)
        if role_before == "assistant":  # the turn goes on with no header of its own
            return first - len(text[floor:first].lstrip("\n"))
        if role_before == "user" or is_call:
            raise BadRecordError(_NO_MASK)
        return floor + len(text[floor:first].rstrip(" "))

    def _end(self, text: str, last: int, gap_end: int, has_calls: bool, goes_on: bool) -> int:
        stops = [stop for stop in (self._ending.stop, self._call_stop if has_calls else "") if stop]
        ends = []
        for stop in stops:
            at = text.find(stop, last, gap_end)
            if at >= 0:
                ends.append(at + len(stop))
        if ends:
            return min(ends)
        if self._ending.stop and self._ending.closes_last and not goes_on:
            raise BadRecordError(_NO_MASK)
        header = self._after_question.header if self._after_question else ""
        at = text.find(header, last, gap_end) if goes_on and header else -1
        return last + len(text[last:at].rstrip()) if at >= 0 else last


def _without_echoes(placed: list[Placed]) -> list[Placed]:
    """Keep the first place of each call's name: templates repeat it in the header of the result."""
    seen: set[int] = set()
    kept = []
    for start, end, fragment in placed:
        if fragment.kind == CALL:
            if id(fragment) in seen:
                continue
            seen.add(id(fragment))
        kept.append((start, end, fragment))
    return kept


def _generated_spans(
    generated: list[Span], placed: list[Placed], messages: list[Message], untrained: set[int]
) -> list[Span] | None:
    """Follow the template's own marks, unless one of them holds both what is trained on and what is not."""
    starts, spans = [start for start, _, _ in placed], []
    for start, end in generated:
        inside = {
            fragment.message
            for _, _, fragment in placed[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, end)]
        }
        if any(messages[number]["role"] != "assistant" for number in inside):
            return None
        if inside & untrained and not inside <= untrained:
            return None
        if untrained and not inside:  # no telling whose it is
            return None
        if not inside & untrained:
            spans.append((start, end))
    return spans


def leaves_out_words(spans: list[Span], trace: Trace, messages: list[Message], untrained: set[int]) -> bool:
    """Say whether some words of a turn that should be trained on lie outside the spans."""
    starts = [start for start, _ in spans]
    for start, end, fragment in _without_echoes(trace.placed):
        if fragment.text and messages[fragment.message]["role"] == "assistant" and fragment.message not in untrained:
            spans_begun = bisect.bisect_right(starts, start)
            if not spans_begun or spans[spans_begun - 1][1] < end:
                return True
    return False

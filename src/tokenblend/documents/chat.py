"""Rendering a conversation, and finding the stretches that the assistant wrote."""

import datetime
import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from tokenblend.documents.messages import Message
from tokenblend.documents.records import BadRecordError
from tokenblend.documents.sandbox import Sandbox, render
from tokenblend.errors import DataError
from tokenblend.store.options import ChatRecipe

Span = tuple[int, int]
TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
"""What `strftime_now` gives, so that tomorrow's bytes are today's."""

_OPEN, _CLOSE = "\ufdd0\ufdd1", "\ufdd1\ufdd0"  # noncharacters, which text does not hold
_MARKS = "tokenblend_generation_marks"
_NO_MASK = (
    "cannot find an assistant turn in the template's output; add {% generation %} to it, or set `loss_mask: false`"
)


class _Generation(Extension):
    """{% generation %}, with which a template says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("enclose", [nodes.Name(_MARKS, "load")]), [], [], body, lineno=line)

    def enclose(self, marks: tuple[str, str], caller: Callable[[], str]) -> str:
        return marks[0] + caller() + marks[1]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _sandbox() -> Sandbox:
    sandbox = Sandbox([_Generation], trim_blocks=True, lstrip_blocks=True)
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": TEMPLATE_DATE.strftime}
    return sandbox


def _compile(source: str) -> jinja2.Template:
    try:
        return _sandbox().metered(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise DataError(f"cannot be rendered: the chat template is not valid Jinja ({error}).") from None


class _Landmarks(NamedTuple):
    header: str
    """Opens an assistant turn."""
    unprompted_header: str
    """The same, for a template that ignores `add_generation_prompt`."""
    header_ends_question: bool
    """As [/INST] does."""
    ending: str
    last_ending: str
    """Some templates end the last turn differently, or add an EOS after it."""


class Template:
    def __init__(self, source: str, variables: dict[str, str]) -> None:
        self._plain = _compile(source)
        self._marked = "endgeneration" in source
        self._variables = {**variables, "documents": None}

    def render(self, messages: list[Message], tools: Any, prompt: bool = False, marked: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        given[_MARKS] = (_OPEN, _CLOSE) if marked else ("", "")
        try:
            return render(self._plain, self._variables | given, "the chat template")
        except DataError:
            raise
        except Exception as error:
            raise BadRecordError(f"the chat template failed: {str(error)[:200]}") from None

    def assistant_spans(self, messages: list[Message], tools: Any, text: str) -> list[Span]:
        """Each turn from the end of its header to its end-of-turn token, in characters of `text`."""
        if self._marked and (spans := self._marked_spans(messages, tools, text)) is not None:
            return spans
        spans = []
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                through = text if number == len(messages) - 1 else self.render(messages[: number + 1], tools)
                start = self._turn_start(messages[:number], tools, text)
                end = self._turn_end(through.rstrip(), text)
                if not (spans[-1][1] if spans else 0) <= start <= end:
                    raise BadRecordError(_NO_MASK)
                spans.append((start, end))
        return spans

    def _marked_spans(self, messages: list[Message], tools: Any, text: str) -> list[Span] | None:
        pieces = re.split(f"{_OPEN}|{_CLOSE}", self.render(messages, tools, marked=True))
        if "".join(pieces) != text:
            return None
        spans, position = [], 0
        for number, piece in enumerate(pieces):
            spans += [(position, position + len(piece))] if number % 2 else []
            position += len(piece)
        return spans

    def _turn_start(self, before: list[Message], tools: Any, text: str) -> int:
        marks = self._landmarks
        if before and text.startswith(prompt := self.render(before, tools, prompt=True) + marks.unprompted_header):
            return len(prompt)
        # Reasoning templates rewrite earlier turns as the conversation goes on, so count headers instead.
        earlier = self.render(before, tools).count(marks.header) if before else 0
        return _end_of_occurrence(text, marks.header, earlier + (not marks.header_ends_question))

    def _turn_end(self, through: str, text: str) -> int:
        marks = self._landmarks
        if marks.header_ends_question:  # some templates add one after every conversation
            through = through.removesuffix(marks.header).rstrip()
        if text.startswith(through):
            return len(through)
        if not through.endswith(marks.last_ending):
            raise BadRecordError(_NO_MASK)
        return _end_of_occurrence(text, marks.ending, through.removesuffix(marks.last_ending).count(marks.ending) + 1)

    @functools.cached_property
    def _landmarks(self) -> _Landmarks:
        """Learnt from a made-up conversation."""
        turns = [{"role": role, "content": f"@{n}@"} for n, role in enumerate(["user", "assistant"] * 2)]
        asked, prompted = self.render(turns[:1], None), self.render(turns[:1], None, prompt=True)
        whole = self.render(turns, None)
        opening, _, rest = whole.partition("@1@")
        last_ending = rest.rpartition("@3@")[2].strip()
        tag = re.match(r"\s*(<[^<>]+>)", rest)
        ending = tag[1] if tag else os.path.commonprefix([rest.lstrip(), last_ending]).strip()
        shared = opening if prompted == asked else _without_half_a_tag(os.path.commonprefix([prompted, opening]))
        # A space that ends a bare header is part of the next word's token, and so is trained on.
        header = shared[len(asked) :].rstrip(" ") if shared.startswith(asked) else ""
        unprompted = header if prompted == asked else ""
        if not header.strip():
            header = opening.rpartition("@0@")[2].strip().removeprefix(ending).strip()
        return _Landmarks(header, unprompted, bool(header) and header in asked, ending, last_ending)


def _without_half_a_tag(text: str) -> str:
    """What two different openings, such as <think> and <tool_call>, have in common."""
    return re.sub(r"<[^<>]*$", "", text)


def _end_of_occurrence(text: str, landmark: str, count: int) -> int:
    pieces = text.split(landmark, count) if landmark else []
    if len(pieces) <= count:
        raise BadRecordError(_NO_MASK)
    return len(text) - len(pieces[-1])


@functools.lru_cache(maxsize=8)
def _template(source: str, variables: tuple[tuple[str, str], ...]) -> Template:
    return Template(source, dict(variables))


def template_for(chat: ChatRecipe, has_tools: bool) -> Template:
    source = (has_tools and chat.templates.get("tool_use")) or chat.templates.get("default")
    if not source:
        raise DataError("holds conversations, and the tokenizer has no chat template. Add `chat_template`.")
    return _template(source, tuple(chat.variables.items()))

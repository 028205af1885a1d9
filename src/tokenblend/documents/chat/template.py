"""A chat template, compiled to render as `apply_chat_template` does."""

import datetime
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from tokenblend.documents.chat.messages import Message
from tokenblend.documents.records import BadRecordError
from tokenblend.documents.sandbox import Sandbox, render
from tokenblend.errors import DataError
from tokenblend.wording import as_reason

Span = tuple[int, int]

TEMPLATE_DATE = datetime.datetime(2025, 1, 1)
"""What `strftime_now` gives, so that tomorrow's bytes are today's."""

_MARKS = "tokenblend_generation_marks"

_SEARCHING_METHODS = ("split", "rsplit", "partition", "rpartition", "replace", "startswith", "endswith", "find")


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


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> tuple[jinja2.Template, frozenset[str], frozenset[str]]:
    try:
        compiled, tree = _sandbox().metered(source), _sandbox().parse(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise DataError(f"cannot be rendered: the chat template is not valid Jinja ({error}).") from None
    words = {node.attr for node in tree.find_all(nodes.Getattr)} | _texts(list(tree.find_all(nodes.Const)))
    sought = [node.expr for node in tree.find_all(nodes.Compare) if node.ops[0].op in ("in", "notin")]
    for call in tree.find_all(nodes.Call):
        sought += call.args[:1] if getattr(call.node, "attr", "") in _SEARCHING_METHODS else []
    tags = {text.strip() for text in _texts(sought) if len(text.strip()) > 2 and text.strip()[0] in "<[/"}
    return compiled, frozenset(words), frozenset(tags)


def _texts(found: list[Any]) -> set[str]:
    return {node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str)}


class Template:
    words: frozenset[str]
    """The keys and texts that it names, such as the roles that it knows."""
    sought_tags: frozenset[str]
    """What it looks for inside messages, such as </think>."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        self._compiled, self.words, self.sought_tags = _compile(source)
        self._variables = {"documents": None, **variables}

    def render(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, marks: tuple[str, str] = ("", "")
    ) -> str:
        """Render a conversation. `marks` are printed around each {% generation %} block."""
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, _MARKS: marks}
        try:
            return render(self._compiled, self._variables | given, "the chat template")
        except DataError:
            raise
        except Exception as error:
            raise BadRecordError(f"the chat template failed: {as_reason(error)}") from None

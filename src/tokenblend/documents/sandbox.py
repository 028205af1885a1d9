"""The Jinja sandbox for templates that come with a tokenizer or a blend. Every rendering is held to a budget."""

import functools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenblend.errors import DataError

_STEPS = 1_000_000
_CHARS = 16 << 20
CHARS_PER_STEP = 256
_STEPS_PER_CHECK = 512
_SECONDS_PER_MILLION_STEPS = 10
"""Ten times what they take. It catches steps that are slow, such as searching one long text again and again."""
_MOST_BITS = 1 << 14
_NUMBER = re.compile(r"\d{1,30}")
_FORMAT_FIELD = re.compile(r"%[^a-zA-Z%(]*(?:\([^)]*\)[^a-zA-Z%]*)?|\{[^{}]*")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_METHODS = frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "get", "items"})
"""Of texts and mappings: they change nothing and grow nothing."""
_FREE_FILTERS = ("length", "count", "default", "d", "first", "last", "items")
_DEEP_INPUT = 40
_plain_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class RunawayError(Exception):
    """A template asked for more than its budget; the message says of what."""


def size_chars(value: Any) -> int:
    """Measure a value as it would print. A template has paid for all that it built, so this is bounded too."""
    return len(value) if isinstance(value, str) else len(repr(value))


class Budget(threading.local):
    """What the rendering in this thread has left."""

    def __init__(self) -> None:
        self.start({})

    def start(self, inputs: dict[str, Any]) -> None:
        self.credit = _STEPS_PER_CHECK
        """Steps until the next `settle`. Hot paths subtract from it themselves."""
        self._state: tuple[dict[str, Any], int, float, tuple[int, int] | None] = (inputs, 0, 0.0, None)

    def spend(self, steps: int) -> None:
        self.credit -= steps
        if self.credit < 0:
            self.settle()

    def settle(self) -> None:
        inputs, spent, started, limits = self._state
        spent, self.credit = spent + _STEPS_PER_CHECK - self.credit, _STEPS_PER_CHECK
        now = time.thread_time()
        self._state = (inputs, spent, started or now, limits)
        if spent > _STEPS and spent > self._limits()[0]:
            raise RunawayError(f"takes over {self._limits()[0]:,} steps")
        seconds = now - (started or now)
        if seconds > _SECONDS_PER_MILLION_STEPS * max(1, spent / 1e6):
            raise RunawayError(f"is still running after {seconds:.0f} seconds")

    def make(self, chars: int) -> None:
        """Pay for a value of this size, if possible before it exists."""
        if chars > _CHARS and chars > self._limits()[1]:
            raise RunawayError(f"makes a value of over {self._limits()[1]:,} characters")
        self.spend(chars // CHARS_PER_STEP)

    def _limits(self) -> tuple[int, int]:
        """Steps and characters. They grow with the input, which is measured only when that matters."""
        inputs, spent, started, limits = self._state
        if limits is None:
            chars = sum(size_chars(value) for value in inputs.values() if not callable(value))
            # Real templates look through all messages for each message.
            items = max((len(value) for value in inputs.values() if isinstance(value, list)), default=0)
            limits = _STEPS + 2 * chars + 8 * min(items, 5000) ** 2, _CHARS + 8 * chars
            self._state = (inputs, spent, started, limits)
        return limits


BUDGET = Budget()


def pay_for_operator(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * right if operator == "**" and abs(left) > 1 else left.bit_length()
        if bits + right.bit_length() > _MOST_BITS:
            raise RunawayError(f"makes a number of over {_MOST_BITS:,} bits")
    elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
        times, repeated = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(repeated, Sequence):
            BUDGET.make(max(times, 0) * size_chars(repeated))
    elif operator == "%" and isinstance(left, str | bytes):
        BUDGET.make(_formatted(left, right if isinstance(right, tuple) else (right,)))
    elif operator == "+":
        BUDGET.make(size_chars(left) + size_chars(right))
        BUDGET.spend(len(left) if isinstance(left, list | tuple) else 0)


def _widest(arguments: Sequence[Any]) -> int:
    return max((abs(value) if isinstance(value, int) else size_chars(value) for value in arguments), default=0)


def _padded(subject: Any, arguments: Sequence[Any]) -> int:
    return size_chars(subject) + _widest(arguments)


def _filled(subject: Any, arguments: Sequence[Any]) -> int:
    return _widest(arguments[:1]) * max(8, _widest(arguments[1:]))


def _indented(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    return len(text) + (len(text.splitlines()) + text.count("\t") + 1) * _widest(arguments)


def _replaced(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    if len(arguments) < 2 or not isinstance(arguments[0], str):
        return _multiplied(subject, arguments)
    return len(text) + text.count(arguments[0]) * size_chars(arguments[1])


def _formatted(subject: Any, arguments: Sequence[Any]) -> int:
    text = str(subject)
    fields = _FORMAT_FIELD.findall(text)
    widths = sum(int(number) for field in fields for number in _NUMBER.findall(field))
    if "*" in text or any(field.endswith((":", "<", ">", "^", ".")) for field in fields):  # a width is an argument
        widths += len(fields) * max(map(int, _NUMBER.findall(repr(arguments))), default=0)
    return len(text) + widths + len(fields) * max(map(size_chars, arguments), default=0)


def _multiplied(subject: Any, arguments: Sequence[Any]) -> int:
    return size_chars(subject) * (1 + _widest(arguments))


def _keyed(subject: Any, arguments: Sequence[Any]) -> int:
    return len(arguments[0]) * max(map(size_chars, arguments[1:]), default=1)


GROWTH: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    **dict.fromkeys(("batch", "slice"), _filled),
    **dict.fromkeys(("indent", "expandtabs"), _indented),
    **dict.fromkeys(("format", "format_map"), _formatted),
    **dict.fromkeys(("translate", "urlize"), _multiplied),
    "wordwrap": lambda subject, arguments: _multiplied(subject, [text for text in arguments if isinstance(text, str)]),
    "round": lambda subject, arguments: _widest(arguments) * 1024,
    "join": lambda items, arguments: len(items) * _widest(arguments),
    "sum": lambda items, arguments: len(items) * sum(len(item) for item in items if isinstance(item, list | tuple)),
    "replace": _replaced,
    "fromkeys": _keyed,
}
"""For the filters and methods whose result can be far larger than their input: the most characters that it has."""


class _Namespace(Namespace):
    """Keeps its values as ordinary attributes, which Python finds several times faster than Jinja's class does."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        self.__dict__.update(*arguments, **values)

    def __repr__(self) -> str:
        return "<Namespace>"  # its content can change after it has been paid for

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        self.__dict__[name] = value


class _DictMaker:
    """Stands for `dict`, without being a class that leads to other classes."""

    def __call__(self, /, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as chat templates expect it: unsorted, and with nothing escaped for HTML."""
    if indent or separators:
        items = repr(value).count(",") + _depth(value)
        width = (indent if isinstance(indent, int) else len(indent or "")) * _depth(value)
        BUDGET.make(items * (width + size_chars(separators)))
    elif not (ensure_ascii or sort_keys) and indent is None:
        return _plain_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [item for item in level if isinstance(item, dict | list | tuple)]:
        depth += 1
        level = [item for outer in containers for item in (outer.values() if isinstance(outer, dict) else outer)]
    return depth


@jinja2.pass_context  # which keeps Jinja from working it out once, at compile time
def _step(context: Context, value: Any) -> Any:
    budget = BUDGET
    budget.credit = credit = budget.credit - 1
    if credit < 0:
        budget.settle()
    return value


def _paid(value: Any) -> Any:
    if type(value) is not str:
        printed = repr(value)
        BUDGET.make(len(printed))
        BUDGET.spend(printed.count("[") + printed.count("{") + printed.count(",") // 2)  # items are slow for their size
    elif len(value) >= CHARS_PER_STEP:
        BUDGET.make(len(value))
    return value


def _paid_items(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        BUDGET.spend(1)
        yield _paid(item)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    growth, first = GROWTH.get(name), int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*arguments: Any, **options: Any) -> Any:
        subject = arguments[first]
        if name in ("join", "sum"):  # they may be given a generator, which cannot be measured
            subject = list(subject)
            arguments = (*arguments[:first], subject, *arguments[first + 1 :])
        if growth:
            BUDGET.make(growth(subject, [*arguments[first + 1 :], *options.values()]))
        if isinstance(subject, list | range):
            BUDGET.spend(len(subject) // 8)
        result = function(*arguments, **options)
        if name in ("map", "batch", "slice"):
            return _paid_items(result)
        if isinstance(result, list):
            BUDGET.spend(len(result) // 8)
        return _paid(result) if isinstance(result, str) else result

    return metered


class _Meter(NodeTransformer):
    """Makes a template pay for each turn of a loop, and for what it puts together."""

    def visit_For(self, node: nodes.For) -> nodes.For:
        self.generic_visit(node)
        if isinstance(node.test, nodes.Expr):
            node.test = _through("_step", node.test)
        else:
            node.body.insert(0, nodes.ExprStmt(_through("_step", nodes.Const(None))))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _through("_paid", nodes.Concat([_pay_for(child) for child in node.nodes]))

    def visit_List(self, node: nodes.List | nodes.Tuple) -> nodes.Node:
        self.generic_visit(node)
        if getattr(node, "ctx", "load") == "load":
            node.items = [_pay_for(item) for item in node.items]
        return node

    visit_Tuple = visit_List

    def visit_Pair(self, node: nodes.Pair) -> nodes.Node:
        self.generic_visit(node)
        node.key, node.value = _pay_for(node.key), _pay_for(node.value)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [_pay_for(child) for child in node.nodes]
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        self.generic_visit(node)
        return _through("_add", node.left, node.right)


def _through(filter_name: str, node: nodes.Expr, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, filter_name, list(arguments), [], None, None, lineno=node.lineno)


def _pay_for(node: nodes.Expr) -> nodes.Expr:
    is_paid = isinstance(node, nodes.Filter) and node.name in ("_add", "_paid")
    return node if is_paid or isinstance(node, nodes.Const | nodes.TemplateData) else _through("_paid", node)


def _add(left: Any, right: Any) -> Any:
    if type(left) is not str or type(right) is not str:
        pay_for_operator("+", left, right)
    elif (chars := len(left) + len(right)) >= 16 * CHARS_PER_STEP:
        BUDGET.make(chars)
    return left + right


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with the filters and globals of `apply_chat_template`, less those that are random."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, extensions: Iterable[Any] = (), **options: Any) -> None:
        super().__init__(extensions=[*extensions, "jinja2.ext.loopcontrols"], **options)
        del self.filters["random"], self.globals["lipsum"]
        self.globals |= {"dict": _DictMaker(), "namespace": _Namespace}
        self.filters["tojson"] = _tojson
        self.filters = {
            name: function if name in _FREE_FILTERS else _metered_filter(name, function)
            for name, function in self.filters.items()
        } | {"_step": _step, "_paid": _paid, "_add": _add}

    def metered(self, source: str | nodes.Template) -> jinja2.Template:
        """Compile a template for `render`. Raises what Jinja raises for one that is not valid."""
        BUDGET.start({})  # Jinja works out constant expressions now
        tree = _Meter().visit(self.parse(source) if isinstance(source, str) else source)
        template = self.from_string(tree.set_lineno(1).set_environment(self))
        template.globals = dict(template.globals)  # a ChainMap is slow to copy, and each rendering copies it
        return template

    def concat(self, pieces: Iterable[str]) -> str:
        pieces = list(pieces)
        BUDGET.make(sum(map(len, pieces)))
        return "".join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        pay_for_operator(operator, left, right)
        return self.binop_table[operator](left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Answer the commonest lookups at once: the sandbox's own checks are most of a rendering's time."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if ((kind is _Namespace or kind is LoopContext) and attribute[0] != "_") or (
            (kind is str or kind is dict) and attribute in _PLAIN_METHODS
        ):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        options.pop("_loop_vars", None)  # Jinja's own, for functions that take the context; there are none here
        options.pop("_block_vars", None)
        if type(function) is BuiltinMethodType and function.__name__ in _PLAIN_METHODS:
            return function(*arguments, **options)
        BUDGET.spend(8)
        if function is _Namespace:
            return _Namespace(*arguments, **options)
        # The sandbox hands out `str.format` in a wrapper.
        method = getattr(function, "__wrapped__", function) if type(function) is FunctionType else function
        subject = getattr(method, "__self__", None)
        if subject is not None:
            if method.__name__ == "join" and arguments:
                arguments = (list(arguments[0]), *arguments[1:])
                BUDGET.make(GROWTH["join"](arguments[0], [subject]))
            elif growth := GROWTH.get(method.__name__):
                BUDGET.make(growth(subject, [*arguments, *options.values()]))
        if isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs):
            _paid((arguments, options))  # it gathers them into a new value
        result = super().call(context, function, *arguments, **options)
        return _paid(result) if isinstance(result, str | bytes | dict) else result


def render(template: jinja2.Template, variables: dict[str, Any], name: str) -> str:
    """Render within the budget. A template that exceeds it fails the source, since it would on the next record too."""
    BUDGET.start(variables)
    try:
        context = template.new_context({**template.globals, **variables}, shared=True)  # `render` copies them twice
        return template.environment.concat(template.root_render_func(context))
    except RecursionError:
        if _depth(variables) > _DEEP_INPUT:
            raise jinja2.TemplateError("the record is nested too deeply") from None
        reason = "calls itself without end"
    except RunawayError as error:
        reason = str(error)
    except OverflowError as error:
        if not str(error).startswith("Range too big"):
            raise
        reason = "asks for a range of over 100,000 numbers"
    raise DataError(f"cannot be rendered: {name} {reason} for one record. Look for a runaway loop or value in it.")

"""`where`: a Jinja expression that says which records to keep.

A comparison with a field that is null or missing, or of another type, is neither true nor false, as in SQL. So such a
row matches neither `a > 1` nor `not a > 1`, and may still match `a > 1 or b > 1`. A text that spells a number
counts as one beside a number.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

import jinja2
import msgspec
from jinja2 import nodes

from tokenblend.documents.record_templates import WHOLE_RECORD
from tokenblend.documents.records import filled_lines, split_lines
from tokenblend.documents.sandbox import Sandbox, render
from tokenblend.documents.text_numbers import SpelledValue, is_number, on_spelled_value, read_text
from tokenblend.errors import BlendFileError, DataError
from tokenblend.sources.record_lines import count_lines, has_too_many_values
from tokenblend.sources.segments import MAX_RECORD_VALUES

FieldPath = tuple[str | int, ...]
Truth = bool | None
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "gt": operator.gt,
    "gteq": operator.ge,
    "lt": operator.lt,
    "lteq": operator.le,
    "in": lambda value, choices: value in choices,
    "notin": lambda value, choices: value not in choices,
}
_TESTS_OF_TYPE = ("true", "false", "boolean", "number", "integer", "float", "sameas")
_MINDS_NULLS = ("none", "defined", "undefined", "default", "d")


def value_at(record: Any, path: FieldPath) -> Any:
    """Give the value that a path leads to, or UNSET."""
    for step in path:
        if record is None:
            return None
        try:
            record = record[step]
        except (LookupError, TypeError):
            return msgspec.UNSET
    return record


def dotted_path(path: FieldPath) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True)
class Condition:
    """A part of the expression with no `and`, `or` or `not` at its top."""

    paths: tuple[FieldPath, ...]
    required: tuple[FieldPath, ...]
    """Those of `paths` that it does not itself test for being null."""
    test: Callable[[dict[str, Any]], bool]
    """Raises for a value of the wrong type."""

    def applies_to(self, record: dict[str, Any]) -> bool:
        return all(
            (value := value_at(record, path)) is not None and value is not msgspec.UNSET for path in self.required
        )

    def __call__(self, record: dict[str, Any]) -> Truth:
        try:
            return self.test(record) if self.applies_to(record) else None
        except DataError:
            raise
        except Exception:
            return None


@dataclass(frozen=True)
class RowFilter:
    fields: tuple[str, ...]
    """The top-level fields that it reads."""
    conditions: tuple[Condition, ...]
    truth: Callable[[dict[str, Any]], Truth]

    def sort_lines(self, data: bytes, first_line: int | None = None) -> tuple[list[int], list[int], list[int]]:
        """Sort the lines of JSON Lines into those that match, those that do not, and those that are not valid JSON."""
        groups: tuple[list[int], list[int], list[int]] = ([], [], [])
        for line, record in self._records(data):
            try:
                groups[2 if record is None else 0 if self.truth(record) else 1].append(line)
            except DataError as error:
                raise naming_line(error, first_line, line) from None
        return groups

    def _records(self, data: bytes) -> Iterator[tuple[int, dict[str, Any] | None]]:
        try:  # the usual case: every line is valid, and the other fields need not be built
            self._refuse_huge_fields(data)
            records = _decoder(self.fields, Any)(data)
            if len(records) == count_lines(data):
                return enumerate(records)
        except (ValueError, RecursionError):
            pass
        return whole_records(data)

    def _refuse_huge_fields(self, data: bytes) -> None:
        if len(data) <= MAX_RECORD_VALUES:
            return
        for name, raw in (item for record in _decoder(self.fields, msgspec.Raw)(data) for item in record.items()):
            if has_too_many_values(bytes(raw)):
                raise DataError(
                    f"cannot be filtered: a row's `{name}` has over {MAX_RECORD_VALUES:,} values. Use another field."
                )


def whole_records(data: bytes) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line that is not blank with its record, which is None if it is not valid JSON or is past a limit."""
    for number, line in filled_lines(split_lines(data)):
        try:
            record = msgspec.UNSET if has_too_many_values(line) else json.loads(line.decode())
        except (ValueError, RecursionError):
            record = msgspec.UNSET
        yield number, None if record is msgspec.UNSET else record if isinstance(record, dict) else {}


def naming_line(error: DataError, first_line: int | None, line: int) -> DataError:
    """Add the row's place to its error, where the reader knows how many lines lie before the segment."""
    return error if first_line is None else DataError(f"{error} The row is on line {first_line + line + 1}.")


@functools.cache
def _decoder(fields: tuple[str, ...], value_type: Any) -> Callable[[bytes], list[Any]]:
    kind = TypedDict("Fields", dict.fromkeys(fields, value_type), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(kind).decode_lines


@functools.lru_cache(maxsize=64)
def compile_filter(source: str) -> RowFilter:
    conditions: list[Condition] = []
    try:
        match _sandbox().parse(f"{{{{ {source} }}}}").body:
            case [nodes.Output(nodes=[expression])]:
                truth = _logic(expression, conditions)
            case _:
                raise jinja2.TemplateError("expected one expression")
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise BlendFileError(
            f"`where` is not a valid Jinja expression ({error}). Write it without braces, with ==, and, or and not: "
            "score >= 3 and lang == 'en'."
        ) from None
    fields = sorted({str(path[0]) for condition in conditions for path in condition.paths})
    if not fields:
        raise BlendFileError("`where` reads no field, so it is the same for every row. Write it as in: score >= 3.")
    return RowFilter(tuple(fields), tuple(conditions), truth)


@functools.cache
def _sandbox() -> Sandbox:
    sandbox = Sandbox(undefined=jinja2.ChainableUndefined)
    sandbox.tests = sandbox.tests | {name: on_spelled_value(sandbox.tests[name]) for name in _TESTS_OF_TYPE}
    return sandbox


def _logic(node: nodes.Expr, conditions: list[Condition]) -> Callable[[dict[str, Any]], Truth]:
    if isinstance(node, nodes.Not):
        inner = _logic(node.node, conditions)
        return lambda record: None if (truth := inner(record)) is None else not truth
    if not isinstance(node, nodes.And | nodes.Or):
        conditions.append(condition := _condition(node))
        return condition
    left, right, decisive = _logic(node.left, conditions), _logic(node.right, conditions), isinstance(node, nodes.Or)

    def truth(record: dict[str, Any]) -> Truth:
        if (first := left(record)) is decisive or (second := right(record)) is decisive:
            return decisive
        return None if first is None or second is None else not decisive

    return truth


def _condition(node: nodes.Expr) -> Condition:
    found = list(_paths(node, is_guarded=False))
    paths = tuple(dict.fromkeys(path for path, _ in found))
    required = tuple(path for path in paths if (path, True) not in found)
    return Condition(paths, required, _simple_comparison(node) or _rendered_test(node, paths))


def _path(node: nodes.Node) -> FieldPath | None:
    match node:
        case nodes.Name(name=name):
            return () if name == WHOLE_RECORD else (name,)
        case nodes.Getattr(node=outer, attr=step) | nodes.Getitem(node=outer, arg=nodes.Const(value=step)):
            return None if (start := _path(outer)) is None else (*start, step)
    return None


def _paths(node: nodes.Node, is_guarded: bool) -> Iterator[tuple[FieldPath, bool]]:
    """Yield the fields that a node reads, and whether each is only looked at by a test for null."""
    if (path := _path(node)) is not None:
        yield (path or (WHOLE_RECORD,)), is_guarded
        return
    children = list(node.iter_child_nodes())
    if isinstance(node, nodes.Call):  # `range` is no field, and neither is the `startswith` of `url.startswith`
        children = [*node.node.iter_child_nodes(), *node.iter_child_nodes(exclude=("node",))]
    is_guarded |= isinstance(node, nodes.Test | nodes.Filter) and node.name in _MINDS_NULLS
    for child in children:
        yield from _paths(child, is_guarded)


def _simple_comparison(node: nodes.Expr) -> Callable[[dict[str, Any]], bool] | None:
    """Compare a field with a constant without Jinja: it is quicker, and can refuse to call "n/a" unequal to 3."""
    if not (isinstance(node, nodes.Compare) and len(node.ops) == 1 and (path := _path(node.expr))):
        return None
    try:
        constant, compare = node.ops[0].expr.as_const(), _OPERATORS[node.ops[0].op]
    except nodes.Impossible:
        return None
    kinds = {isinstance(one, str) for one in (constant if isinstance(constant, list | tuple) else [constant])}
    is_order = compare in (operator.lt, operator.le, operator.gt, operator.ge)
    is_quoted_number, may_need_number = is_order and is_number(read_text(constant)), is_order or False in kinds

    def test(record: dict[str, Any]) -> bool:
        value = value_at(record, path)
        if may_need_number and isinstance(value := read_text(value), SpelledValue):
            return bool(compare(value, constant))
        if is_quoted_number and isinstance(value, int | float):
            return bool(compare(value, read_text(constant)))
        # Beside '2020', a text such as 2021-03-01T08:00 has its place, and "n/a" has none.
        if (isinstance(value, str) not in kinds and kinds) or (is_quoted_number and not value[:1].isdigit()):
            raise TypeError(f"it compares {type(value).__name__} with {constant!r}")
        return bool(compare(value, constant))

    return test


def _with_text_read(value: Any, path: FieldPath) -> Any:
    """Copy a value as far as a path leads, and read the text at its end."""
    if not path:
        return read_text(value)
    if (inner := value_at(value, path[:1])) is msgspec.UNSET or not isinstance(value, dict | list):
        return value
    copied: Any = value.copy()
    copied[path[0]] = _with_text_read(inner, path[1:])
    return copied


def _rendered_test(node: nodes.Expr, paths: tuple[FieldPath, ...]) -> Callable[[dict[str, Any]], bool]:
    """Have Jinja print `not` the expression, which is True or False whatever its value."""
    template = _sandbox().metered(nodes.Template([nodes.Output([nodes.Not(node)])]))

    def test(record: dict[str, Any]) -> bool:
        record = functools.reduce(_with_text_read, paths, record)
        return render(template, {WHOLE_RECORD: record} | record, "`where`") == "False"

    return test

"""`where`: a Jinja expression that says which records to keep.

A field that is null counts as missing. A missing flag is false. A comparison with a field that is missing, or of
another type, is neither true nor false, as in SQL. So such a row matches neither `a > 1` nor `not a > 1`, and may still
match `a > 1 or b > 1`. A text that spells a number, a date or a list counts as one.
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from tokenblend.documents.record_templates import WHOLE_RECORD
from tokenblend.documents.records import is_message, split_lines
from tokenblend.documents.sandbox import Sandbox, render
from tokenblend.errors import BlendFileError, DataError
from tokenblend.limits import LIMITS
from tokenblend.selection.filters.patterns import compile_pattern, has_pattern
from tokenblend.selection.filters.text_values import (
    DATE,
    ISO_START,
    Date,
    SpelledValue,
    holds,
    is_number,
    is_set,
    moment_of,
    on_spelled_value,
    read_collection,
    read_date,
    read_text,
)
from tokenblend.sources.record_lines import count_lines, filled_lines, has_too_many_values
from tokenblend.spec.filters import PATTERN_TESTS, as_template, operands_of, path_of

FieldPath = tuple[str | int, ...]

Record = dict[str, Any]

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

_ORDERS = ("gt", "gteq", "lt", "lteq", "ge", "le", "greaterthan", "lessthan")
"""As operators, and as tests."""

_TESTS_OF_FLAGS = ("true", "false", "sameas")

_TESTS_OF_TYPE = ("boolean", "number", "integer", "float")

_TESTS_FOR_MISSING = ("none", "defined", "undefined", "string", "mapping", *_TESTS_OF_TYPE)

_CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}
"""pandas has NaN where a value is missing."""


def value_at(record: Any, path: FieldPath) -> Any:
    """Give the value that a path leads to, or UNSET."""
    for step in path:
        if record is None:
            return None
        try:
            record = (read_collection(record) if type(record) is str else record)[step]
        except (LookupError, TypeError):
            return msgspec.UNSET
    return record


def _has(record: Record, path: FieldPath) -> bool:
    value = value_at(record, path)
    return value is not None and value is not msgspec.UNSET


def dotted_path(path: FieldPath) -> str:
    return ".".join(map(str, path))


@dataclass(frozen=True)
class Condition:
    """A part of the expression with no `and`, `or` or `not` at its top."""

    paths: tuple[FieldPath, ...]
    required: tuple[FieldPath, ...]
    """Those of `paths` of which it does not itself say what a missing value means."""
    test: Callable[[Record], bool]
    """Raises for a value of the wrong type."""
    is_flag: bool

    def applies_to(self, record: Record) -> bool:
        for path in self.required:  # noqa: SIM110 (this runs for every row, and `all` is slower)
            if not _has(record, path):
                return False
        return True

    def truth(self, if_missing: Truth, record: Record) -> Truth:
        try:
            return self.test(record) if self.applies_to(record) else if_missing
        except DataError:
            raise
        except Exception:
            return None


class Gaps(msgspec.Struct, frozen=True, array_like=True):
    """What some rows lack of the values that the filter reads."""

    rows: int = 0
    undecided: int = 0
    """Rows for which the filter is neither true nor false."""
    first_line: int = 0
    first_field: str = ""
    lacking: frozenset[str] = frozenset()
    """The fields that no row has, unless the filter says what that means."""
    lack_matters: bool = False
    steady_flags: frozenset[str] = frozenset()
    """The flags that every row has, and some as false. Whatever wrote them does not leave them out."""

    def then(self, later: "Gaps", lines_between: int = 0) -> "Gaps":
        if not later.rows:
            return self
        return Gaps(
            self.rows + later.rows,
            self.undecided + later.undecided,
            self.first_line if self.undecided else lines_between + later.first_line,
            self.first_field or later.first_field,
            self.lacking & later.lacking if self.rows else later.lacking,
            self.lack_matters or later.lack_matters,
            self.steady_flags | later.steady_flags,
        )


class SortedLines(NamedTuple):
    matching: list[int]
    unmatched: list[int]
    unreadable: list[int]
    """Those that are not valid JSON."""
    gaps: Gaps


@dataclass(frozen=True)
class RowFilter:
    fields: tuple[str, ...]
    """The top-level fields that it reads."""
    conditions: tuple[Condition, ...]
    truth: Callable[[Record], Truth]
    strict_truth: Callable[[Record], Truth]
    """For this one, a missing flag is not false."""

    def required(self, is_flag: bool) -> set[FieldPath]:
        """Give the flags, or the other fields, of which no part of the filter says what a missing value means."""
        minded = {path for part in self.conditions for path in part.paths if path not in part.required}
        return {path for part in self.conditions if part.is_flag == is_flag for path in part.required} - minded

    def sort_lines(
        self, data: bytes, first_line: int | None = None, shared: Mapping[str, Any] | None = None
    ) -> SortedLines:
        """Sort the lines of JSON Lines. `shared` has the fields that hold for every record which lacks them."""
        records = self._records(data)
        shared = {name: value for name, value in (shared or {}).items() if name in self.fields}
        if shared:
            records = [(line, None if record is None else shared | record) for line, record in records]
        matching, unmatched, unreadable, undecided, truth_of = [], [], [], [], self.truth
        try:
            for line, record in records:
                if record is None:
                    unreadable.append(line)
                elif truth := truth_of(record):
                    matching.append(line)
                else:
                    unmatched.append(line)
                    if truth is None:
                        undecided.append((line, record))
        except DataError as error:
            raise naming_line(error, first_line, line) from None
        readable = [record for _, record in records if record is not None]
        return SortedLines(matching, unmatched, unreadable, self._gaps(readable, undecided))

    def _gaps(self, records: list[Record], undecided: list[tuple[int, Record]]) -> Gaps:
        line, field = 0, ""
        if undecided:
            line, first = undecided[0]
            failed = next(part for part in self.conditions if _is_undecided(part, first))
            field = dotted_path(min(failed.paths, key=lambda path: _has(first, path)))
        flags = self.required(is_flag=True)
        lacking = {path for path in flags | self.required(False) if not any(_has(row, path) for row in records)}
        matters = bool(lacking) and any(self.strict_truth(record) is None for record in records)
        steady = {
            path
            for path in flags
            if not all(read_text(value_at(row, path)) for row in records) and all(_has(row, path) for row in records)
        }
        names = [frozenset(map(dotted_path, paths)) for paths in (lacking, steady)]
        return Gaps(len(records), len(undecided), line, field, names[0], matters, names[1])

    def _records(self, data: bytes) -> list[tuple[int, Record | None]]:
        try:  # the usual case: every line is valid, and the other fields need not be built
            self._refuse_huge_fields(data)
            records = _decoder(self.fields, Any)(data)
            if len(records) == count_lines(data):
                return list(enumerate(records))
        except (ValueError, RecursionError):
            pass
        return [
            (line, record and {name: record[name] for name in self.fields if name in record})
            for line, record in whole_records(data)
        ]

    def _refuse_huge_fields(self, data: bytes) -> None:
        if len(data) <= LIMITS.record_values:
            return
        for name, raw in (item for record in _decoder(self.fields, msgspec.Raw)(data) for item in record.items()):
            if has_too_many_values(bytes(raw)):
                raise DataError(
                    f"cannot be filtered: a row's `{name}` has over {LIMITS.record_values:,} values. Use another field."
                )


def whole_records(data: bytes) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yield each line that is not blank with its record, which is None if it is not valid JSON or is past a limit."""
    for number, line in filled_lines(split_lines(data)):
        try:
            record = (
                msgspec.UNSET if has_too_many_values(line) else json.loads(line.decode(), parse_constant=_CONSTANTS.get)
            )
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
def compile_filter(source: str, content_fields: tuple[str, ...] = (), key: str = "where") -> RowFilter:
    """A text in one of `content_fields` is a document, even if it looks like a list."""
    conditions: dict[int, Condition] = {}
    try:
        match _sandbox().parse(as_template(source)).body:
            case [nodes.Output(nodes=[expression])]:
                conditions = {id(part): _condition(part, content_fields) for part in _parts(expression)}
            case _:
                raise jinja2.TemplateError("expected one expression")
        truths = [_logic(expression, conditions, missing_flag) for missing_flag in (False, None)]
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise BlendFileError(
            f"`{key}` is not a valid Jinja expression ({error}). Write it without braces, with ==, and, or and not: "
            "score >= 0.5 and lang == 'en' and url is search('[.]edu')."
        ) from None
    fields = sorted({str(path[0]) for condition in conditions.values() for path in condition.paths})
    if not fields:
        raise BlendFileError("`where` reads no field, so it is the same for every row. Write it as in: score >= 3.")
    return RowFilter(tuple(fields), tuple(conditions.values()), *truths)


@functools.cache
def _sandbox() -> Sandbox:
    sandbox = Sandbox(undefined=jinja2.ChainableUndefined)
    spelled = {name: on_spelled_value(sandbox.tests[name]) for name in (*_TESTS_OF_FLAGS, *_TESTS_OF_TYPE)}
    patterns: dict[str, Any] = {name: functools.partial(has_pattern, name) for name in PATTERN_TESTS}
    sandbox.tests = sandbox.tests | spelled | {"none": lambda value: value is None or jinja2.is_undefined(value)}
    sandbox.tests |= patterns
    sandbox.filters |= {"strptime": read_date, "_date": _date_constant}
    return sandbox


def _parts(node: nodes.Node) -> Iterator[nodes.Node]:
    if isinstance(node, nodes.Not | nodes.And | nodes.Or):
        for child in node.iter_child_nodes():
            yield from _parts(child)
    else:
        yield node


def _logic(node: nodes.Node, conditions: dict[int, Condition], missing_flag: Truth) -> Callable[[Record], Truth]:
    if condition := conditions.get(id(node)):
        return functools.partial(condition.truth, missing_flag if condition.is_flag else None)
    left, *others = (_logic(child, conditions, missing_flag) for child in node.iter_child_nodes())
    if not others:
        return lambda record: None if (truth := left(record)) is None else not truth
    right, decisive = others[0], isinstance(node, nodes.Or)

    def truth(record: Record) -> Truth:
        first = left(record)
        if first is decisive:
            return decisive
        second = right(record)
        if second is decisive:
            return decisive
        return None if first is None or second is None else not decisive

    return truth


def _is_undecided(condition: Condition, record: Record) -> bool:
    try:
        return condition.truth(False if condition.is_flag else None, record) is None
    except DataError:  # the filter did not get to this part
        return False


def _condition(node: nodes.Node, content_fields: tuple[str, ...]) -> Condition:
    match node:
        case nodes.Compare(expr=value, ops=[nodes.Operand(op="eq" | "ne" as op, expr=nodes.Const(value=None))]):
            node = nodes.Test(value, "none" if op == "eq" else "defined", [], [], None, None)
        case nodes.Test(name=name, args=[nodes.Const(value=str(pattern))]) if name in PATTERN_TESTS:
            compile_pattern(pattern)  # a mistake in it stops the run before any work
    found = list(_paths(node, is_minded=False))
    paths = tuple(dict.fromkeys(path for path, _ in found))
    required = tuple(path for path in paths if (path, True) not in found)
    readers = _readers(paths, content_fields)
    is_flag = bool(path_of(node)) or (isinstance(node, nodes.Test) and node.name in _TESTS_OF_FLAGS)
    return Condition(paths, required, _direct_test(node, content_fields) or _rendered_test(node, readers), is_flag)


def _readers(paths: Iterable[FieldPath], content_fields: tuple[str, ...]) -> dict[FieldPath, Callable[[Any], Any]]:
    return {path: _read_content if dotted_path(path) in content_fields else _read_value for path in paths}


def _paths(node: nodes.Node, is_minded: bool) -> Iterator[tuple[FieldPath, bool]]:
    """Yield the fields that a node reads, and whether it says what it means that one is missing."""
    if (path := path_of(node)) is not None:
        yield (path or (WHOLE_RECORD,)), is_minded
        return
    is_minded |= isinstance(node, nodes.Test) and node.name in _TESTS_FOR_MISSING
    is_minded |= isinstance(node, nodes.Filter) and node.name in ("default", "d")
    tested = node.left if isinstance(node, nodes.Or) else node.test if isinstance(node, nodes.CondExpr) else None
    for child in operands_of(node):
        yield from _paths(child, is_minded or (child is tested and bool(path_of(child))))


def _direct_test(node: nodes.Node, content_fields: tuple[str, ...]) -> Callable[[Record], bool] | None:
    """Do the commonest tests without Jinja: it is quicker, and can refuse to call "n/a" unequal to 3."""
    if flag := path_of(node):
        field = dotted_path(flag)
        if field in content_fields:
            return lambda record: bool(value_at(record, flag))
        return lambda record: is_set(_read_collection(value_at(record, flag)), field)
    match node:
        case nodes.Test(name=name, node=subject, args=[nodes.Const(value=str(pattern))]) if name in PATTERN_TESTS:
            if searched := path_of(subject):
                return lambda record: has_pattern(name, value_at(record, searched), pattern)
        case nodes.Compare(expr=nodes.Const(value=item), ops=[nodes.Operand(op="in" | "notin" as op, expr=right)]):
            if path := path_of(right):
                return _membership(item, path, op == "in", dotted_path(path) in content_fields)
        case nodes.Compare(expr=left, ops=[nodes.Operand(op=op, expr=right)]) if path := path_of(left):
            try:
                return _comparison(path, op, right.as_const())
            except nodes.Impossible:
                return None
    return None


def _membership(item: Any, path: FieldPath, is_wanted: bool, is_content: bool) -> Callable[[Record], bool]:
    field = dotted_path(path)

    def test(record: Record) -> bool:
        value = value_at(record, path)
        return (holds(value, item, field) if type(value) is str and not is_content else item in value) == is_wanted

    return test


def _comparison(path: FieldPath, op: str, constant: Any) -> Callable[[Record], bool]:
    compare, is_order, is_list = _OPERATORS[op], op in _ORDERS, isinstance(constant, list | tuple)
    if is_list and op in ("eq", "ne"):
        return lambda record: bool(compare(_read_collection(value_at(record, path)), list(constant)))
    kinds = {isinstance(item, str) for item in (constant if is_list else [constant])}
    if is_list:
        constant = [_date_constant(item, False) if isinstance(item, str) else item for item in constant]
    elif isinstance(constant, str) and op not in ("in", "notin"):
        constant = _date_constant(constant, is_order)
    is_quoted_number = is_order and is_number(read_text(constant))
    may_need_number = (is_order or False in kinds) and not isinstance(constant, Date)

    def test(record: Record) -> bool:
        value = value_at(record, path)
        if may_need_number and isinstance(value := read_text(value), SpelledValue):
            return bool(compare(value, constant))
        if is_quoted_number and isinstance(value, int | float):
            return bool(compare(value, read_text(constant)))
        if isinstance(constant, Date) and type(value) in (int, float):
            raise constant.beside_number()
        # Beside '2020', a text such as 2021-W09 has its place, and "n/a" has none.
        if (isinstance(value, str) not in kinds and kinds) or (is_quoted_number and not value[:1].isdigit()):
            raise TypeError(f"it compares {type(value).__name__} with {constant!r}")
        return bool(compare(value, constant))

    return test


@functools.lru_cache(maxsize=1024)
def _date_constant(text: str, is_order: bool) -> Date | str:
    """Read a constant as a date if it is one. Under `==`, one that is not written year first is a text."""
    is_date, is_iso = DATE.fullmatch(text), ISO_START.match(text)
    if not ((is_date or is_iso) if is_order else (is_date and is_iso)):
        return text
    moment = moment_of(text)
    if moment is None and not is_iso:
        raise BlendFileError(f"`where` has the date {text!r}, which has no one meaning. Write it as in '2024-12-31'.")
    return Date(moment) if moment else text


class _DateReader(NodeTransformer):
    """Makes dates of the constants that are compared."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        is_order = any(operand.op in _ORDERS for operand in node.ops)
        if node.ops[0].op not in ("in", "notin"):
            node.expr = self._dated(node.expr, is_order)
        for operand in node.ops:
            if isinstance(operand.expr, nodes.List | nodes.Tuple):
                operand.expr.items = [self._dated(item, False) for item in operand.expr.items]
            elif operand.op not in ("in", "notin"):
                operand.expr = self._dated(operand.expr, is_order)
        return node

    def visit_Test(self, node: nodes.Test) -> nodes.Node:
        self.generic_visit(node)
        node.args = [self._dated(argument, node.name in _ORDERS) for argument in node.args]
        return node

    def _dated(self, node: nodes.Expr, is_order: bool) -> nodes.Expr:
        text = node.value if isinstance(node, nodes.Const) else None
        if isinstance(text, str) and isinstance(_date_constant(text, is_order), Date):
            return nodes.Filter(node, "_date", [nodes.Const(is_order)], [], None, None)
        return node


def _read_collection(value: Any) -> Any:
    return read_collection(value) if type(value) is str else value


def _read_value(value: Any) -> Any:
    return read_text(_read_collection(value))


def _read_content(value: Any) -> Any:
    messages = _read_collection(value) if type(value) is str and value.startswith("[{") else None
    return messages if isinstance(messages, list) and is_message(messages[0]) else read_text(value)


def _with_value_read(value: Any, path: FieldPath, read: Callable[[Any], Any]) -> Any:
    """Copy a value as far as a path leads, and read the text at its end."""
    if value is None:
        return jinja2.ChainableUndefined()
    if not path:
        return read(value)
    value = _read_collection(value)
    if (inner := value_at(value, path[:1])) is msgspec.UNSET or not isinstance(value, dict | list):
        return value
    copied: Any = value.copy()
    copied[path[0]] = _with_value_read(inner, path[1:], read)
    return copied


def _rendered_test(node: nodes.Node, readers: Mapping[FieldPath, Callable[[Any], Any]]) -> Callable[[Record], bool]:
    """Have Jinja print `not` the expression, which is True or False whatever its value."""
    printed = _printer(nodes.Not(node), readers, "`where`")
    return lambda record: printed(record) == "False"


def _printer(node: nodes.Node, readers: Mapping[FieldPath, Callable[[Any], Any]], key: str) -> Callable[[Record], str]:
    template = _sandbox().metered(nodes.Template([nodes.Output([_DateReader().visit(node)])]))

    def printed(record: Record) -> str:
        for path, read in readers.items():
            record = _with_value_read(record, path, read)
        return render(template, {WHOLE_RECORD: record} | record, key)

    return printed


@functools.lru_cache(maxsize=64)
def compile_number(source: str, content_fields: tuple[str, ...] = ()) -> Callable[[Record], float]:
    """Compile the `by` of `keep_best`. It gives NaN where a field is missing, or the result is no number."""
    [output] = _sandbox().parse(as_template(source)).body
    [node] = output.iter_child_nodes()
    paths = [path for path, _ in _paths(node, is_minded=False)]
    printed = _printer(node, _readers(paths, content_fields), "`keep_best`")

    def number(record: Record) -> float:
        try:
            return float(printed(record))
        except DataError:
            raise
        except Exception:
            return math.nan

    return number

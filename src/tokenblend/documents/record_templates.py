"""Jinja over the fields of one record."""

import functools
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import meta, nodes

from tokenblend.documents.records import BadRecordError, describe_missing
from tokenblend.documents.sandbox import Sandbox, render
from tokenblend.errors import BlendFileError, DataError
from tokenblend.wording import as_reason

WHOLE_RECORD = "record"
"""Reaches fields whose names Jinja cannot spell: `record['first name']`."""


class _Missing(jinja2.Undefined):
    """May be tested, and may not be printed: a misspelt field would otherwise vanish silently."""

    __str__ = jinja2.Undefined._fail_with_undefined_error


class _Null(jinja2.ChainableUndefined):
    """A null field. It prints as nothing, where Jinja would print None."""


def _printable(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise jinja2.TemplateError(f"it prints a {type(value).__name__}; pick an item, or use `join` or `tojson`")
    return "" if value is None else value


@functools.cache
def _sandbox() -> Sandbox:
    sandbox = Sandbox(undefined=_Missing, finalize=_printable, keep_trailing_newline=True)
    sandbox.tests["none"] = lambda value: value is None or isinstance(value, _Null)
    return sandbox


@dataclass(frozen=True)
class RecordTemplate:
    key: str
    """The blend's key that holds it, for messages."""
    fields: tuple[str, ...]
    """The top-level fields that it reads."""
    compiled: jinja2.Template

    def render(self, record: dict[str, Any]) -> str:
        values = {name: _Null() if record[name] is None else record[name] for name in self.fields if name in record}
        try:
            return render(self.compiled, {WHOLE_RECORD: values} | values, f"`{self.key}`")
        except DataError:
            raise
        except Exception as error:
            absent = next((name for name in self.fields if name not in record and repr(name) in str(error)), None)
            reason = describe_missing(record, absent) if absent else as_reason(error)
            raise BadRecordError(f"`{self.key}` failed: {reason}") from None


@functools.lru_cache(maxsize=64)
def compile_record_template(source: str, key: str) -> RecordTemplate:
    """Compile the template that the blend holds under `key`, and find the fields that it reads."""
    try:
        compiled, tree = _sandbox().metered(source), _sandbox().parse(source)
        names = meta.find_undeclared_variables(tree)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise BlendFileError(f"`{key}` is not valid Jinja: {error}") from None
    # Jinja leaves out its own globals, and a field may be named `range`.
    called = {id(call.node) for call in tree.find_all(nodes.Call)}
    uncalled = (node for node in tree.find_all(nodes.Name) if id(node) not in called)
    names |= {node.name for node in uncalled if node.name in compiled.globals}
    if WHOLE_RECORD in names:
        lookups = [item for item in tree.find_all(nodes.Getitem) if getattr(item.node, "name", "") == WHOLE_RECORD]
        if inner := {str(item.arg.value) for item in lookups if isinstance(item.arg, nodes.Const)}:
            names = (names - {WHOLE_RECORD}) | inner
    if not names:
        raise BlendFileError(f"`{key}` reads no field, so every record would be the same. Write one as {{{{ name }}}}.")
    return RecordTemplate(key, tuple(sorted(names)), compiled)

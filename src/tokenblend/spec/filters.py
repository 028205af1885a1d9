"""How the `where`s of a file, its groups, its sources and its variants combine. It works on unchecked data."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
from jinja2 import nodes

from tokenblend.errors import BlendFileError

Section = dict[str, Any]
_EACH = "__each__"
"""Stands for `{each}`, which does not parse outside quotes."""
PATTERN_TESTS = ("search", "match", "fullmatch")
"""Named as in Python's `re`."""
_LITERAL = re.compile(rf"""\b(?:{"|".join(PATTERN_TESTS)})\s*\(?\s*(['"])(?:\\.|(?!\1)[^\\])*\1""", re.DOTALL)


def as_template(expression: str) -> str:
    r"""Give what Jinja parses. A pattern's escapes are left to RE2: Jinja would read `\b` as a backspace."""

    def escaped(escape: re.Match[str]) -> str:
        return escape[0] if escape[1] in "\\'\"u" else f"\\{escape[0]}"

    raw = _LITERAL.sub(lambda literal: re.sub(r"\\(.)", escaped, literal[0]), expression)
    return f"{{{{ {raw} }}}}"


def members_of(section: Section, key: str = "sources") -> list[Section]:
    members = section.get(key)
    return [member for member in members if isinstance(member, dict)] if isinstance(members, list) else []


def with_members(section: Section, change: Callable[[Section], Section], key: str = "sources") -> Section:
    """Copy a section, with each of its members changed. The original may be a YAML alias that others share."""
    if not members_of(section, key):
        return section
    return section | {key: [change(member) if isinstance(member, dict) else member for member in section[key]]}


def with_filters_joined(blend: Section) -> Section:
    """Make the filters of the file, the group and the source all hold. `where: null` lifts those above it."""
    return _unnested(blend, lambda outer, inner: f"({outer}) and ({inner})")


def as_published(config: Section) -> Section:
    """Read a version's config.yaml, in which the innermost filter is the source's whole filter."""
    return _unnested(config, lambda outer, inner: inner)


def _unnested(section: Section, join: Callable[[str, str], str]) -> Section:
    """Move each `where` that has another below it onto its members, until no source has two."""
    outer = section.get("where")

    def inheriting(member: Section) -> Section:
        if _is_filter(member.get("where")):
            return member | {"where": join(str(outer), member["where"])}
        return {"where": outer} | member

    if _is_filter(outer) and _has_filter_within(section):
        section = with_members({key: value for key, value in section.items() if key != "where"}, inheriting)
    return with_members(section, lambda member: _unnested(member, join))


def _is_filter(where: Any) -> bool:
    return isinstance(where, str) and bool(where.strip())


def _has_filter_within(section: Section) -> bool:
    return any(_is_filter(member.get("where")) or _has_filter_within(member) for member in members_of(section))


def gives_way(entry: Section, where: Any, place: str, other_slices: list[list[nodes.Node]]) -> bool:
    """Tell whether a variant's `where` replaces that of an entry further in. If not, both hold.

    `other_slices` has the conditions of each other source with the entry's input.
    """
    own = entry["where"]
    if not _is_filter(own):
        return own is None and not other_slices and entry.get("format") not in ("llmc", "megatron")
    conditions = conditions_of(own)
    shared = [part for part in conditions if _EACH not in repr(part) and all(part in other for other in other_slices)]
    if len(shared) < len(conditions):  # the rest divides an input among sources, and must stay
        fields = {name for part in shared for name in _field_names(part)}
        if contested := fields & _fields_of(where) if _is_filter(where) else fields:
            raise BlendFileError(
                f"{place} has `where: {own}` in the blend that this one extends. That divides an input among sources "
                f"and also tests `{min(contested)}`, which this one's `where` may be meant to replace or to add to. "
                "List that entry under `sources` by its `name`, with the rest of its `where` or with all of it."
            )
        return False
    if not _is_filter(where):
        return True
    old, new = _fields_of(own), _fields_of(where)
    if old & new and old - new:
        raise BlendFileError(
            f"{place} has `where: {own}` in the blend that this one extends. This one's `where` also tests "
            f"`{min(old & new)}`, but not `{min(old - new)}`, so it may be meant to replace that or to add to it. "
            "List that entry under `sources` by its `name`, with the rest of its `where` or with all of it."
        )
    return bool(old & new)


def conditions_of(where: Any) -> list[nodes.Node]:
    """Split a filter at its outermost `and`s."""
    if not _is_filter(where):
        return []
    try:
        template = jinja2.Environment().parse(as_template(where.replace("{each}", _EACH)))
        return [part for output in template.body for node in output.iter_child_nodes() for part in _joined_by_and(node)]
    except (jinja2.TemplateError, RecursionError):  # reported when the filter is compiled
        return []


def _joined_by_and(node: nodes.Node) -> list[nodes.Node]:
    return [*_joined_by_and(node.left), *_joined_by_and(node.right)] if isinstance(node, nodes.And) else [node]


def _fields_of(where: str) -> set[str]:
    return {name for part in conditions_of(where) for name in _field_names(part)}


def _field_names(node: nodes.Node) -> Iterator[str]:
    path = path_of(node)
    if path:
        yield ".".join(map(str, path))
        return
    for child in operands_of(node):
        yield from _field_names(child)


def path_of(node: nodes.Node) -> tuple[str | int, ...] | None:
    """Give the steps to the field that a node of an expression stands for, if it is one. `record` has none."""
    match node:
        case nodes.Name(name=name):
            return () if name == "record" else (name,)
        case nodes.Getattr(node=outer, attr=step) | nodes.Getitem(node=outer, arg=nodes.Const(value=step)):
            start = path_of(outer)
            return None if start is None else (*start, step)
    return None


def operands_of(node: nodes.Node) -> list[nodes.Node]:
    if isinstance(node, nodes.Call):  # `range` is no field, and neither is the `startswith` of `url.startswith`
        return [*node.node.iter_child_nodes(), *node.iter_child_nodes(exclude=("node",))]
    return list(node.iter_child_nodes())

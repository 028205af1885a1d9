"""Parses YAML into plain data, with line numbers. Scalars stay text, so `config: no` is Norwegian and not false."""

import json
from typing import Any

import yaml

from tokenblend.errors import BlendFileError
from tokenblend.spec.values import BareScalar

MOST_DEPTH = 64
_MOST_ALIASED_VALUES = 200_000
_MOST_ALIASED_CHARACTERS = 32_000_000
_LONGEST_KEY = 1024
Place = tuple[str | int, ...]


def parse_yaml(raw: bytes, file: str) -> tuple[Any, dict[Place, int]]:
    """Return the data, and the line of each key and list item."""
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BlendFileError(f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    builder = _Builder(file)
    try:
        root = yaml.compose(text.rstrip("\x1a"), yaml.SafeLoader)
        return (None if root is None else builder.build(root, ())), builder.lines
    except RecursionError:
        raise BlendFileError(f"{file} nests over {MOST_DEPTH} levels deep. Flatten it.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Check the indentation, and quote values that hold `: ` or start with * { [ & or @."
        if "\\t" in str(error.problem):
            hint = "Indent with spaces."
        elif "'`'" in str(error.problem):
            hint = "Remove the ``` lines that came with it from a page, or quote the value."
        elif "\xa0" in text:
            hint = "The file has no-break spaces, as text copied from a page does. Replace them with plain ones."
        raise BlendFileError(f"{file}, line {line}: not valid YAML ({error.problem}). {hint}") from None
    except yaml.YAMLError as error:
        raise BlendFileError(f"{file} is not valid YAML: {str(error).splitlines()[0]}") from None


class _Builder:
    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: dict[Place, int] = {}
        self.built: set[yaml.Node] = set()
        self.aliased_values = self.aliased_characters = 0

    def _mistake(self, place: Place, text: str) -> BlendFileError:
        """Blame the top-level key: deeper down, an alias has the lines of its anchor."""
        line = self.lines.get(place[:1], 1)
        return BlendFileError(f"{self.file}, line {line}: `{place[0] if place else ''}` {text}")

    def _count(self, node: yaml.Node, place: Place) -> None:
        """Count what aliases repeat, since they can make a small file describe a huge tree."""
        if len(place) > MOST_DEPTH:
            raise self._mistake(place, f"nests over {MOST_DEPTH} levels deep, or an alias contains itself. Flatten it.")
        if node in self.built:
            self.aliased_values += 1
            self.aliased_characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self.built.add(node)
        if self.aliased_values > _MOST_ALIASED_VALUES or self.aliased_characters > _MOST_ALIASED_CHARACTERS:
            raise self._mistake(
                place,
                f"expands to over {_MOST_ALIASED_VALUES:,} values or {_MOST_ALIASED_CHARACTERS:,} characters. Use "
                "fewer aliases: sources inherit the options of their group, and of the top of the file.",
            )

    def build(self, node: yaml.Node, place: Place) -> Any:
        self._count(node, place)
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            if node.tag == "tag:yaml.org,2002:null":
                return None
            return node.value if node.style else BareScalar(node.value.strip())
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*place, number)) for number, item in enumerate(node.value)]
        return self._mapping(node, place)

    def _mapping(self, node: yaml.Node, place: Place) -> dict[str, Any]:
        bases: list[dict[str, Any]] = []
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode) or len(key_node.value) > _LONGEST_KEY:
                raise BlendFileError(
                    f"{self.file}, line {line}: a key must be a name of up to {_LONGEST_KEY:,} characters, and not a "
                    "list or a mapping. Put quotes around a value that starts with `{`, as in '{{ title }}'."
                )
            self._count(key_node, place)
            key = key_node.value.strip()
            if key == "<<":
                merged = self.build(value_node, (*place, key))
                for base in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(base, dict):
                        raise BlendFileError(f"{self.file}, line {line}: `<<` takes an alias of a mapping.")
                    bases.append(base)
            elif key in own:
                first = self.lines[(*place, key)]
                raise BlendFileError(
                    f"{self.file}, line {line}: duplicate key `{key}`, first given on line {first}. "
                    "Remove one, or start a new list item with `- `."
                )
            else:
                self.lines[(*place, key)] = line
                own[key] = self.build(value_node, (*place, key))
        return {key: value for one in (*reversed(bases), own) for key, value in one.items()}

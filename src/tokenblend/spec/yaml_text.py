"""Parses YAML into plain data, with line numbers. Scalars stay text, so `config: no` is Norwegian and not false."""

import json
from typing import Any

import yaml

from tokenblend.errors import BlendFileError
from tokenblend.spec.values import BareScalar

MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # aliases can make a small file describe a huge tree
Place = tuple[str | int, ...]


def parse_yaml(raw: bytes, file: str) -> tuple[Any, dict[Place, int]]:
    """Return the data, and the line of each key and list item."""
    if len(raw) > MAX_BYTES:
        raise BlendFileError(f"{file} is over 1 MiB, so it is not a blend file. Data files go under `sources`.")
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
        raise BlendFileError(f"{file} nests too deeply, or an alias contains itself.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Check the indentation, and quote values that hold `: ` or start with * { [ & or @."
        if "\\t" in str(error.problem):
            hint = "Indent with spaces."
        elif "\xa0" in text:
            hint = "The file has no-break spaces, as text copied from a page does. Replace them with plain ones."
        raise BlendFileError(f"{file}, line {line}: not valid YAML ({error.problem}). {hint}") from None
    except yaml.YAMLError as error:
        raise BlendFileError(f"{file} is not valid YAML: {str(error).splitlines()[0]}") from None


class _Builder:
    def __init__(self, file: str) -> None:
        self.file = file
        self.lines: dict[Place, int] = {}
        self.values = 0

    def build(self, node: yaml.Node, place: Place) -> Any:
        self.values += 1
        if self.values > _MAX_VALUES:
            raise BlendFileError(f"{self.file} expands to over {_MAX_VALUES:,} values. Use fewer aliases.")
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            if node.tag == "tag:yaml.org,2002:null":
                return None
            return node.value if node.style else BareScalar(node.value.strip())
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*place, number)) for number, item in enumerate(node.value)]
        return self._mapping(node, place)

    def _mapping(self, node: yaml.Node, place: Place) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = str(key_node.value).strip(), key_node.start_mark.line + 1
            if key == "<<":
                merged = self.build(value_node, (*place, key))
                for base in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(base, dict):
                        raise BlendFileError(f"{self.file}, line {line}: `<<` takes an alias of a mapping.")
                    inherited = base | inherited
            elif key in own:
                first = self.lines[(*place, key)]
                raise BlendFileError(
                    f"{self.file}, line {line}: duplicate key `{key}`, first given on line {first}. "
                    "Remove one, or start a new list item with `- `."
                )
            else:
                self.lines[(*place, key)] = line
                own[key] = self.build(value_node, (*place, key))
        return inherited | own

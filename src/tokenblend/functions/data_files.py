"""Finds the files that a module names, such as a list of words, so that editing one makes its function run again."""

import ast
import hashlib
import os
from collections.abc import Iterator

import xxhash

_WRITING = {
    "write",
    "writelines",
    "write_text",
    "write_bytes",
    "touch",
    "dump",
    "connect",
    "basicConfig",
    "FileHandler",
}
_WRITE_MODES = {"a", "ab", "a+", "w", "wb", "w+"}


def files_named_in(tree: ast.Module, folder: str) -> Iterator[str]:
    """Yield the local files whose paths a module spells, from its own folder or from the current one.

    A module that writes has none: the file may be its log, which every run would find changed.
    """
    if any(map(_may_write, ast.walk(tree))):
        return
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    names = [text for text in texts if 0 < len(text) < 500 and "\n" not in text]
    paths = [os.path.join(start, name) for start in (folder, os.getcwd()) for name in names]
    paths += [os.path.join(path, name) for path in filter(os.path.isdir, paths) for name in names]
    yield from map(os.path.normpath, filter(os.path.isfile, paths))


def _may_write(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
    arguments = (*node.args, *(keyword.value for keyword in node.keywords))
    modes = {argument.value for argument in arguments if isinstance(argument, ast.Constant)}
    return name in _WRITING or (name == "open" and not _WRITE_MODES.isdisjoint(modes))


def checksum_of_file(path: str) -> str:
    """Empty for one that cannot be read. The function then fails by itself, if it needs the file."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:
        return ""

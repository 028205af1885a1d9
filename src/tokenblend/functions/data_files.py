"""Finds the files that a module names, such as a list of words, so that editing one makes its function run again.

It goes by the module's strings. Watching what the function opens would not do: a key is needed before the function has
run, and Python's audit hooks do not see what native code opens, such as a model's weights.
"""

import ast
import glob
import hashlib
import os
import re
from collections.abc import Iterator

import xxhash

from tokenblend.hashing import key_of

_DEEPEST_FOLDERS = 3
_LARGEST_HASHED_BYTES = 64 << 20
"""A larger file is known by its size and time, or a run with nothing to do would read it."""
_PATTERN = re.compile(r".*\*.*\.\w+")
_WRITE_MODES = {"a", "ab", "at", "a+", "w", "wb", "wt", "w+"}


def files_named_in(tree: ast.Module, folder: str) -> Iterator[str]:
    """Yield a glob for each file, pattern and model's folder that a module names, unless it writes to that name."""
    names = set(_names_in(tree))
    near = _with_subfolders({folder, os.getcwd()}, names)
    everywhere = near | _with_subfolders({os.path.dirname(folder)}, names)
    for name in names - _written_names(tree):
        if _PATTERN.fullmatch(name):
            patterns = (os.path.join(glob.escape(start), os.path.expanduser(name)) for start in near)
            yield from filter(glob.glob, patterns)
        for path in (path for start in everywhere for path in _paths(start, name)):
            if os.path.isfile(path):
                yield glob.escape(path)
            elif name.strip("./") and os.path.isfile(f"{path}/config.json"):
                yield f"{glob.escape(path)}/*"


def _names_in(tree: ast.AST) -> Iterator[str]:
    """Yield the strings that could be paths. An f-string has `*` for each of its fields."""
    for node in ast.walk(tree):
        text = node.value if isinstance(node, ast.Constant) else None
        if isinstance(node, ast.JoinedStr):
            parts = (str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
            text = "".join(parts).removeprefix("*/")
        if isinstance(text, str) and 0 < len(text) < 500 and text.isprintable():
            yield text


def _paths(start: str, name: str) -> set[str]:
    """A name that begins with a slash may be the end of a path, as in `HERE + "/words.txt"`."""
    return {os.path.abspath(os.path.join(start, os.path.expanduser(name))), os.path.abspath(f"{start}/{name}")}


def _with_subfolders(folders: set[str], names: set[str]) -> set[str]:
    """Add the folders that the names lead to, one after another. "/" and ".." are more often no paths."""
    names, newest = {name for name in names if name.strip("./")}, folders
    for _ in range(_DEEPEST_FOLDERS):
        paths = {path for start in newest for name in names for path in _paths(start, name)}
        newest = set(filter(os.path.isdir, paths - folders))
        folders = folders | newest
    return folders


def _written_names(tree: ast.Module) -> set[str]:
    """Find the names of the module's logs and results, which every run would find changed."""
    paths = [path for node in ast.walk(tree) if isinstance(node, ast.Call) for path in _written_by(node)]
    variables = {node.id for path in paths for node in ast.walk(path) if isinstance(node, ast.Name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in variables:
            paths.append(node.value)
    return {name for path in paths for name in _names_in(path)}


def _written_by(call: ast.Call) -> list[ast.expr]:
    """Give the part of a call that says which file it writes, if it does."""
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if name in ("write_text", "write_bytes"):
        return [call.func]
    is_writing = name == "open" and not _WRITE_MODES.isdisjoint(_names_in(call))
    return [call] if is_writing or name in ("basicConfig", "FileHandler") else []


def checksum_of_files(pattern: str) -> str:
    return key_of({path: _checksum(path) for path in sorted(glob.glob(pattern)) if os.path.isfile(path)})


def _checksum(path: str) -> str:
    """Empty for one that cannot be read. The function then fails by itself, if it needs the file."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > _LARGEST_HASHED_BYTES:
                return f"{status.st_size} {status.st_mtime_ns}"
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError:
        return ""

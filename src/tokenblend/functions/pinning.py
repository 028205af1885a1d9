"""Finds all the code that a function reaches, by reading its import statements. Nothing is run."""

import ast
import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator

import msgspec

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.folder import Folder
from tokenblend.functions.data_files import checksum_of_files, files_named_in
from tokenblend.functions.function import Function, Module, files_of


def pin_function(reference: str) -> Function:
    """Pin `/folder/file.py:function` or `package.module:function` as it is now."""
    place, _, name = reference.rpartition(":")
    importlib.invalidate_caches()  # this process may be older than the file
    module, folders = _locate(place) if place.endswith(".py") else (place, [])
    found = _Imports(folders)
    if not found.add(module):
        raise BlendFileError(
            f"`{redact(reference)}`: there is no {'file' if folders else 'module'} {redact(place)}. Name a function as "
            "./file.py:function, with a path from the blend file, or as package.module:function."
        )
    modules = dict(sorted(found.modules.items()))
    data = {pattern: checksum_of_files(pattern) for pattern in sorted(found.data)}
    return Function(module, name, modules, found.versions, tuple(sorted(found.missing)), data)


def on_this_machine(function: Function) -> Function:
    """Key recorded code by the packages and the files that it will find today."""
    versions = dict(function.versions)
    for name in versions:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # calling it says so
            versions[name] = importlib.metadata.version(name)
    return msgspec.structs.replace(
        function, versions=versions, data={pattern: checksum_of_files(pattern) for pattern in function.data}
    )


def _locate(file: str) -> tuple[str, list[str]]:
    """Give a file's name as a module, and the folders to import from: that of its package, and its own."""
    own_folder, name = os.path.split(file.removesuffix(".py"))
    if "." in name:
        raise BlendFileError(f"Python cannot import {redact(file)}, since its name has a second dot. Rename it.")
    folder = own_folder
    while os.path.basename(folder).isidentifier() and Folder(folder).read_if_there("__init__.py") is not None:
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    return name, list(dict.fromkeys([folder, own_folder]))


class _Imports:
    def __init__(self, folders: list[str]) -> None:
        self.modules: dict[str, Module] = {}
        self.versions: dict[str, str] = {}
        self.missing: set[str] = set()
        self.data: set[str] = set()
        self._folders = folders
        self._outside: dict[str, list[str] | None] = {}

    def add(self, name: str) -> bool:
        """Add a module, its packages and all that they import. Tells whether it was found."""
        if self._add_local(name, self._folders):
            return True
        folders = self._folders_outside(name.partition(".")[0])
        return folders is None or self._add_local(name, folders)

    def _add_local(self, name: str, folders: list[str]) -> bool:
        if any(file in self.modules for file in files_of(name)):
            return True
        for folder, file in ((folder, file) for folder in folders for file in files_of(name)):
            if Folder(folder).size_bytes(file) is None:
                continue
            self.modules[file] = module = Module(redact(f"{folder}/{file}"), Folder(folder).read(file))
            parts = name.split(".")
            for depth in range(1, len(parts)):
                self._add_local(".".join(parts[:depth]), [folder])
            tree = _parsed(module)
            self.data.update(files_named_in(tree, os.path.dirname(module.path)))
            for imported in _imported_by(tree, os.path.dirname(file).replace("/", ".")):
                if not self.add(imported):
                    self.missing.add(imported.partition(".")[0])
            return True
        return False

    def _folders_outside(self, top: str) -> list[str] | None:
        """Give the folders from which Python would import a name. None means that a version stands for its code."""
        if top in sys.stdlib_module_names:
            return None
        if top not in self._outside:
            # A folder without `__init__.py` is a package too, which its own files may name.
            parents = [os.path.dirname(folder) for folder in self._folders if os.path.basename(folder) == top]
            folders = _import_folders(top)
            versions = dict(version for folder in folders for version in _installed_in(folder, top))
            self.versions |= versions
            self._outside[top] = None if versions else folders + parents
        return self._outside[top]


def _import_folders(top: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it is loaded, and has no file
        return []
    if spec is None:
        return []
    return [os.path.dirname(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]


def _installed_in(folder: str, top: str) -> Iterator[tuple[str, str]]:
    """Yield the distributions that have put a module into a folder. An editable one has not, so it counts as local."""
    for distribution in importlib.metadata.distributions(path=[folder]):
        listing = distribution.read_text("RECORD")
        if listing is None and folder.endswith("-packages"):  # a system's packages have no record
            listing = distribution.read_text("top_level.txt")
        if re.search(rf"^{top}([/.]|$)", listing or "", re.MULTILINE):
            yield distribution.name, distribution.version


def _parsed(module: Module) -> ast.Module:
    try:
        return ast.parse(module.source, module.path)
    except SyntaxError as error:
        raise BlendFileError(f"{module.path}, line {error.lineno}: {error.msg}. Correct it.") from None


def _imported_by(tree: ast.Module, package: str) -> Iterator[str]:
    """Yield the full name of all that may be a module in an import statement, also of one inside a function."""
    packages = package.split(".") if package else []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = packages[: len(packages) + 1 - node.level] if node.level else []
            parts += [node.module] if node.module else []
            yield from [".".join(parts)] if parts else []
            yield from (".".join([*parts, alias.name]) for alias in node.names if alias.name != "*")

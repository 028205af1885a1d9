"""Runs a pinned function from the code that it holds, and never from the disk.

Each key's modules are imported under a package of their own. So a process that outlives an edit, such as a Dask worker,
runs the new code, and two functions may each have a `helpers.py`.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.abc
import importlib.metadata
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tokenblend.errors import DataError
from tokenblend.functions.function import Function, Module, files_of
from tokenblend.wording import as_reason, did_you_mean

_turn = threading.RLock()
_loaded: dict[str, Callable[[Any], Any]] = {}
_imported_versions: dict[str, str] = {}


class FunctionError(DataError):
    """A user's function has failed. If it did so on a record, the caller knows which, and adds that."""


@contextlib.contextmanager
def calling(function: Function) -> Iterator[Callable[[Any], Any]]:
    """Give what calls the function, and raises FunctionError. Threads take turns, so it need not be thread-safe."""
    with _turn:
        key = function.key
        if key not in _loaded:
            _loaded[key] = _load(function)
        yield functools.partial(_call, function, _loaded[key])


def _call(function: Function, loaded: Callable[[Any], Any], record: Any) -> Any:
    try:
        return loaded(record)
    except (Exception, SystemExit) as error:
        raise FunctionError(f"`{function}` raised {_describe(function, error)}") from error


def _describe(function: Function, error: BaseException) -> str:
    """Name an exception and the innermost line of the user's own that led to it."""
    modules = {module.path: module for module in function.modules.values()}
    frames = traceback.extract_tb(error.__traceback__)[1:]
    frames = [frame for frame in frames if frame.filename in modules] or frames
    text = f"{type(error).__name__}: {as_reason(error)}"
    if not frames:
        return text
    frame = frames[-1]
    line = frame.line or ""
    if frame.filename in modules and frame.lineno:  # the file may have changed, or be on another machine
        line = modules[frame.filename].source.splitlines()[frame.lineno - 1].decode(errors="replace").strip()
    return f"{text}\n  {frame.filename}, line {frame.lineno}, in {frame.name}: {line}"


def _load(function: Function) -> Callable[[Any], Any]:
    _check_versions(function)
    importer = _Importer(function)
    sys.meta_path.insert(0, importer)
    try:
        module = importlib.import_module(importer.full_name(function.module))
    except (Exception, SystemExit) as error:
        raise FunctionError(f"Importing `{function}` raised {_describe(function, error)}") from error
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if function.name not in functions:
        hint = did_you_mean(function.name, functions, "functions")
        raise FunctionError(f"`{function.module}` has no function `{function.name}`. {hint}")
    return functions[function.name]


def _check_versions(function: Function) -> None:
    """Refuse to run other code than the key stands for. A process keeps the version that it imported first."""
    for name, wanted in function.versions.items():
        try:
            found = _imported_versions.setdefault(name, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            found = "none"
        if found != wanted:
            raise FunctionError(
                f"`{function}` uses {name} {wanted}, and a worker has {found}. Install the same "
                "version for all workers, and start them again."
            )


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, function: Function) -> None:
        self._function, self._package = function, f"_tokenblend_{function.key}"
        self._local = {file.removesuffix(".py").partition("/")[0] for file in function.modules}

    def full_name(self, name: str) -> str:
        return f"{self._package}.{name}" if name.partition(".")[0] in self._local else name

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self._package:
            return None
        modules, folder = self._function.modules, f"{inner.replace('.', '/')}/"
        is_package = not inner or any(file.startswith(folder) for file in modules)
        module = next((modules[file] for file in files_of(inner) if file in modules), None)
        return ModuleSpec(name, self, loader_state=module, is_package=is_package) if module or is_package else None

    def exec_module(self, module: ModuleType) -> None:
        code: Module | None = module.__spec__.loader_state if module.__spec__ else None
        if code is None:  # a package without `__init__.py`
            return
        # Standard output is for the command's own result.
        own = {"__import__": self._import, "print": functools.partial(print, file=sys.stderr)}
        vars(module).update(__file__=code.path, __builtins__=vars(builtins) | own)
        exec(compile(code.source, code.path, "exec"), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level == 0 and top in self._local:
            module = __import__(self.full_name(name), fromlist=fromlist)
            return module if fromlist else sys.modules[self.full_name(top)]
        if level == 0 and top in self._function.missing:  # even if `sys.path` now leads to it: it is in no key
            raise ModuleNotFoundError(f"No module named {top!r} beside the file, on PYTHONPATH or installed", name=top)
        return __import__(name, globals, locals, fromlist, level)

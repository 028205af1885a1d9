"""A user's function as a value. It holds its own code, so it runs on a worker that lacks the file."""

import msgspec

from tokenblend.hashing import checksum, key_of


class Module(msgspec.Struct, frozen=True):
    path: str
    """Where it was read. It is the module's `__file__`, and in no key."""
    source: bytes


class Function(msgspec.Struct, frozen=True):
    module: str
    name: str
    modules: dict[str, Module]
    """The local modules that it reaches, by their paths from the folder that they are imported from."""
    versions: dict[str, str]
    """Of the installed distributions that those import."""
    missing: tuple[str, ...]
    """What they import that is neither."""
    data: dict[str, str] = {}
    """The checksums of the files that they name, by glob. Those do not travel with it."""

    @property
    def key(self) -> str:
        sources = {file: checksum(module.source) for file, module in self.modules.items()}
        # Code that asks where it lies may find other files beside it.
        places = [module.path for module in self.modules.values() if b"__file__" in module.source]
        return key_of(self.module, self.name, sources, self.versions, sorted(places), self.data)

    def changed_since(self, before: "Function") -> list[str]:
        """Name the data files and the packages that differ."""
        files = [name for name in before.data | self.data if before.data.get(name) != self.data.get(name)]
        versions = [(name, old, self.versions.get(name, old)) for name, old in before.versions.items()]
        return files + [f"{name} {old} -> {new}" for name, old, new in versions if old != new]

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


def files_of(module: str) -> tuple[str, str]:
    """Give the paths that a module may have, as a package and as a single file."""
    path = module.replace(".", "/")
    return f"{path}/__init__.py", f"{path}.py"

"""Tells one build of tokenblend from another. Many have the same version number."""

import functools
import os
from pathlib import Path

from tokenblend.hashing import checksum, key_of


@functools.cache
def source_digest() -> str:
    """Hash the package's modules. A checkout has links where a wheel has folders, and gives the same."""
    package = Path(__file__).parents[1]
    modules = [
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    checksums = {
        module.relative_to(package).as_posix(): checksum(module.read_bytes())
        for module in modules
        if all(map(str.isidentifier, module.relative_to(package).with_suffix("").parts))  # not an editor's leftovers
    }
    return key_of(checksums)[:12]

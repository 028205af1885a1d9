"""Writes a proposal's blend file and its page, without replacing anything that a user wrote."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from tokenblend.errors import BlendFileError, redact
from tokenblend.fs.filesystems import is_local
from tokenblend.fs.folder import Folder
from tokenblend.hashing import checksum
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import absolute, nearby

_SIGNATURES = {
    ".yaml": "# Written by `tokenblend fit`, which may replace it until you edit it. Checksum: {}\n",
    ".html": "<!-- Written by tokenblend fit. Checksum: {} -->\n",
}


class ProposalFiles:
    """The blend file NAME.yaml, and NAME.html beside it."""

    def __init__(self, output: str | os.PathLike[str]) -> None:
        folder, _, name = absolute(os.fspath(output), os.getcwd()).rpartition("/")
        self.stem, suffix = os.path.splitext(name)
        if suffix.lower() not in (".yaml", ".yml"):
            raise BlendFileError(f"The output is a blend file, so its name must end in .yaml, unlike {name!r}.")
        self._folder, self._names = Folder(folder), {".yaml": name, ".html": f"{self.stem}.html"}
        self.blend_file, self.page = map(self._folder.path, self._names.values())

    def check(self, base: Spec | None) -> None:
        """Raise unless each file is absent, or is still as an earlier fit of the same blend wrote it."""
        for kind, name in self._names.items():
            if (found := self._folder.read_if_there(name)) is None:
                continue
            shown = redact(self._folder.path(name))
            if found != _signed(kind, found.partition(b"\n")[2]):
                raise BlendFileError(f"{shown} exists, and is not as `fit` wrote it. Choose another --output.")
            extended = yaml.safe_load(found).get("extends") if kind == ".yaml" else None
            if extended and not (base and base.file and extended == self._from_here(base.file)):
                raise BlendFileError(f"{shown} is a proposal for {redact(extended)}. Choose another --output.")

    def write(self, blend_text: str, page_text: str) -> None:
        for (kind, name), text in zip(self._names.items(), (blend_text, page_text), strict=True):
            self._folder.write(name, _signed(kind, text.encode(errors="backslashreplace")))

    def extending(self, base: Spec, keys: Mapping[str, Any]) -> str:
        """Write a blend that is published beside the base, where the default store is the same."""
        is_bucket = re.fullmatch(r"\w+://[^/]*", base.blend.output_dir)
        output_dir = f"{base.blend.output_dir}{'/' if is_bucket else '-'}{self.stem}"
        places = {"extends": self._from_here(base.file or ""), "output_dir": self._from_here(output_dir)}
        return _as_yaml(places | dict(keys))

    def _from_here(self, url: str) -> str:
        """Spell a path so that it stays true when a project's folder is moved with the proposal in it."""
        if not (is_local(url) and self._folder.is_local):
            return url
        if (relative := nearby(url, self._folder.url or "/")) is None:
            return url
        return relative if relative.startswith("../") else f"./{relative}"


def weights_alone(shares: Mapping[str, float]) -> str:
    return "# Weights alone. For a blend that runs, give `fit` the base with --blend.\n" + _as_yaml({"weights": shares})


def _as_yaml(keys: Mapping[str, Any]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)


def _signed(kind: str, content: bytes) -> bytes:
    return _SIGNATURES[kind].format(checksum(content)[:12]).encode() + content

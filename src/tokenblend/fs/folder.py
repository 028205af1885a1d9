"""Reads and writes a folder on any storage. Every file that tokenblend keeps is published through this module."""

import contextlib
import datetime
import functools
import itertools
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeVar

from tokenblend.errors import TransientError, redact
from tokenblend.fs.filesystems import filesystem, is_azure, is_local, is_object_store, is_s3, request_to
from tokenblend.fs.listing import local_files, remote_files
from tokenblend.fs.local import is_folder, is_link, make_folders, share
from tokenblend.fs.overlap import at_once, each
from tokenblend.fs.owners import owner_is_dead, unique_name
from tokenblend.fs.s3 import call_s3
from tokenblend.hashing import Bytes

TEMPORARY_SUFFIX = ".tmp"
SET_ASIDE = ".set-aside"
_COPY_SECONDS = 1800
_POINTER_BYTES = 200
_UPLOAD_PARTS_AT_ONCE = 10
Item = TypeVar("Item")
Result = TypeVar("Result")


class Listed(NamedTuple):
    name: str
    size_bytes: int
    modified: float


def temporary_beside(path: str) -> str:
    return f"{path.rsplit('/', 1)[0]}/.{unique_name()}{TEMPORARY_SUFFIX}"


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Make an OS error name the file that was meant, and not its temporary name or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is not None:
            error.filename, error.filename2 = path, None
        raise


@dataclass(frozen=True)
class Folder:
    url: str
    """An absolute path, or an fsspec URL."""

    @property
    def is_local(self) -> bool:
        return is_local(self.url)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.path(name))

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Call a function that makes small requests to this storage on every item, several at a time if that helps."""
        return each(function, items, at_once(self.url))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if self.is_local:
            with open(self.path(name), "rb") as file:
                file.seek(start)
                return file.read() if end is None else file.read(end - start)
        if end is not None and end <= start:
            return b""
        fs, path = filesystem(self.path(name))
        return request_to(self.path(name), lambda: fs.cat_file(path, start=start or None, end=end))

    def read_if_there(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def size_bytes(self, name: str) -> int | None:
        """Return a file's size, or None when it is not there."""
        try:
            if self.is_local:
                return os.stat(self.path(name)).st_size
            if is_s3(self.url):  # `info` would go on to look for a folder of that name
                return call_s3(self.path(name), "head_object")["ContentLength"]
            fs, path = filesystem(self.path(name))
            info = request_to(self.path(name), lambda: fs.info(path))
            return None if info["type"] == "directory" else info["size"]
        except (FileNotFoundError, NotADirectoryError):
            return None

    def files(self) -> list[Listed]:
        """List every file below, by relative name. Raises if any part of the folder cannot be listed."""
        if self.is_local:
            start = len(self.url.rstrip("/")) + 1
            found = (Listed(path[start:], status.st_size, status.st_mtime) for path, status in local_files(self.url))
        else:
            fs, root = filesystem(self.url)
            infos = remote_files(fs, self.url, root)
            found = (Listed(info["name"][len(root) + 1 :], info["size"], _modified(info)) for info in infos)
        return sorted(file for file in found if file.name)

    def write(self, name: str, *parts: Bytes, durable: bool = True) -> None:
        if is_object_store(self.url):
            fs, path = filesystem(self.path(name))
            request_to(self.path(name), lambda: fs.pipe_file(path, b"".join(parts)), writes=True)
            return
        with self.writing(name, durable=durable) as file:
            file.writelines(parts)

    @contextlib.contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[IO[bytes]]:
        """Open a seekable file that appears under `name` only if the block ends well.

        `durable=False` skips the flush to disk, for files that carry their own checksum.
        """
        if not self.is_local:
            # Not `fs.open`: it publishes the partial object when the block raises.
            with tempfile.NamedTemporaryFile(prefix="tokenblend-") as spool:
                yield spool
                spool.flush()
                self._upload(spool.name, name)
            return
        with self._staging(name) as temporary, open(temporary, "x+b") as file:
            share(temporary)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())

    @contextlib.contextmanager
    def _staging(self, name: str) -> Iterator[str]:
        path = self.path(name)
        temporary = temporary_beside(path)
        with naming(path):
            make_folders(os.path.dirname(path))
            try:
                yield temporary
                os.replace(temporary, path)
            finally:
                with contextlib.suppress(OSError):  # it is usually gone, and a leftover is swept later
                    os.unlink(temporary)

    def _upload(self, local_path: str, name: str) -> None:
        fs, path = filesystem(self.path(name))
        if is_object_store(self.url):
            options = {"max_concurrency": _UPLOAD_PARTS_AT_ONCE} if is_s3(self.url) else {}
            request_to(self.path(name), lambda: fs.put_file(local_path, path, **options), writes=True)
            return
        temporary = temporary_beside(path)
        fs.makedirs(path.rsplit("/", 1)[0], exist_ok=True)
        fs.put_file(local_path, temporary)
        fs.mv(temporary, path)

    def copy_from(self, source: "Folder", name: str) -> None:
        """Take an immutable file from `source`, without moving its bytes where that is possible."""
        if self.is_local and source.is_local:
            with contextlib.suppress(OSError):  # another device, or no hard links
                with self._staging(name) as temporary:
                    os.link(source.path(name), temporary)
                return
        source_fs, source_path = filesystem(source.path(name))
        fs, path = filesystem(self.path(name))
        if fs is source_fs and is_object_store(self.url):
            request_to(self.path(name), lambda: fs.cp_file(source_path, path), writes=True)
            if is_azure(self.url):
                self._wait_for_copy(name, source.size_bytes(name))
            return
        with source_fs.open(source_path, "rb") as original, self.writing(name) as copy:
            shutil.copyfileobj(original, copy, 16 << 20)

    def _wait_for_copy(self, name: str, size_bytes: int | None) -> None:
        """adlfs only starts a copy, and Azure shows an empty blob until it is complete."""
        deadline = time.monotonic() + _COPY_SECONDS
        while self.size_bytes(name) != size_bytes:
            if time.monotonic() > deadline:
                raise TransientError(f"Azure has not finished copying {redact(self.path(name))}. Try again later.")
            time.sleep(0.5)

    def point(self, name: str, target: str) -> None:
        """Switch a pointer: a symbolic link on disk, and a file that holds `target` elsewhere."""
        if not self.is_local:
            self.write(name, target.encode())
            return
        with self._staging(name) as temporary:
            try:
                os.symlink(target, temporary)
            except (PermissionError, NotImplementedError):  # exFAT, and many FUSE mounts
                with open(temporary, "x") as file:
                    file.write(target)
                share(temporary)

    def pointer(self, name: str) -> str | None:
        """Read what `point` wrote. None means that nothing has that name."""
        if self.is_local and is_link(self.path(name)):
            return os.readlink(self.path(name))
        if self.is_local and is_folder(self.path(name)):  # a copy that followed the link
            return name
        try:
            target = self.read(name, 0, _POINTER_BYTES if self.is_local else None)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return re.sub(rb"[^ -~]", b"?", target[:_POINTER_BYTES]).decode()  # it may be any file of the user's

    def set_aside(self, name: str) -> str:
        """Move a file, a link or a folder out of the way, and give its new path."""
        places = (f"{SET_ASIDE}/{name}-{number}" for number in itertools.count(1))
        place = next(place for place in places if self.pointer(place) is None)
        if not self.is_local:
            self.write(place, self.read(name))
            self.delete(name)
        elif is_link(self.path(name)):  # a relative link has to lead to the same place from there
            self.point(place, os.path.join("..", os.readlink(self.path(name))))
            self.delete(name)
        else:
            make_folders(self.path(SET_ASIDE))
            os.rename(self.path(name), self.path(place))
        return self.path(place)

    def delete(self, *names: str) -> None:
        """Delete files, in no particular order."""
        if self.is_local:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self.path(name))
        elif names:
            fs, root = filesystem(self.url)

            def delete(name: str) -> None:  # `fs.rm` would read the names as globs
                with contextlib.suppress(FileNotFoundError):
                    request_to(self.path(name), functools.partial(fs.rm_file, f"{root}/{name}"))

            self.each(delete, names)

    def sweep(self) -> None:
        """Remove the temporary files of killed processes."""
        if not self.is_local:
            return
        try:
            temporaries = [file.name for file in self.files() if file.name.endswith(TEMPORARY_SUFFIX)]
        except OSError as error:  # they only take up space, so the run goes on
            logging.getLogger("tokenblend").warning("Cannot look for leftover files in %s: %s", self.url, error)
        else:
            self.delete(*filter(owner_is_dead, temporaries))


def _modified(info: dict[str, Any]) -> float:
    value = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if info.get(key)), 0)
    return value.timestamp() if isinstance(value, datetime.datetime) else float(value)

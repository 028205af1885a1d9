"""Makes the local disk fail for chosen paths. Permissions would not do: the tests may run as root."""

import builtins
import errno
import os
import re

LISTING, STATUS, READING = ("scandir", "listdir"), ("stat", "lstat"), ("open",)


def fail_disk(monkeypatch, calls, pattern, code=errno.EIO):
    """Make the named functions raise for each path that `pattern` is found in."""

    def failing(real):
        def call(path=".", *arguments, **options):
            if isinstance(path, str | os.PathLike) and re.search(pattern, os.fspath(path)):
                raise OSError(code, os.strerror(code), os.fspath(path))
            return real(path, *arguments, **options)

        return call

    for name in calls:
        owner = builtins if name == "open" else os
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))

"""Commands for which file permissions hold, also when the tests run as root."""

import os
import shutil
import subprocess
import sys

import pytest

IS_ROOT = os.geteuid() == 0
COLLEAGUE = 4242
# Root stays the owner of its own files, such as Python's, and loses its power over those of others.
_WITHOUT_PRIVILEGES = ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search,-fowner"]


def python_as_user(code, *arguments, cwd, umask=0o022, env=None):
    if IS_ROOT and not shutil.which("setpriv"):
        pytest.skip("As root, permissions hold only under util-linux's setpriv.")
    command = [*(_WITHOUT_PRIVILEGES if IS_ROOT else []), sys.executable, "-c", code, *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")]))
    environment = {name: value for name, value in (os.environ | {"PYTHONPATH": paths} | (env or {})).items() if value}
    return subprocess.run(command, cwd=cwd, env=environment, umask=umask, capture_output=True, text=True, timeout=300)


def give_to_colleague(folder):
    """Make all that is in a folder another user's, with the modes that it has."""
    for path in [folder, *folder.rglob("*")]:
        os.chown(path, COLLEAGUE, -1, follow_symlinks=False)


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o555)

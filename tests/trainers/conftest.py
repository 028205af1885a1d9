"""Checks with the trainers' own code, which `make test-trainers` runs. A trainer has three files here:

NAME.txt       the requirements of its environment; a line `# --no-deps PACKAGE` adds one without its own
in_NAME.py     functions that run there
check_NAME.py  tests that prepare blends, and call those through the fixture `trainer`

Code that is no package comes from the fixture `checkout`, which looks in the folder $TRAINER_CHECKOUTS.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def trainer(request, tmp_path_factory):
    """Call a function of in_NAME.py. What it raises comes back as a RuntimeError."""
    name = request.path.stem.removeprefix("check_")
    reading, writing = os.pipe()
    python = f"{os.environ['TRAINER_VENVS']}/{name}/bin/python"
    command = [python, request.path.with_name("serving.py"), f"in_{name}", str(writing)]
    options = {"stdin": subprocess.PIPE, "text": True, "pass_fds": [writing], "cwd": tmp_path_factory.mktemp(name)}
    quiet = {"AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=os.environ | quiet, **options) as process, open(reading) as answers:
        os.close(writing)

        def call(function, *arguments, **keywords):
            print(json.dumps([function, arguments, keywords]), file=process.stdin, flush=True)
            answer = json.loads(answers.readline() or '{"error": "The process has ended."}')
            if "error" in answer:
                raise RuntimeError(answer["error"])
            return answer["result"]

        yield call


@pytest.fixture(scope="session")
def checkout():
    """Give the folder of a repository that is no package, by the repository's name. Skip the test without it."""

    def find(name):
        parent = os.environ.get("TRAINER_CHECKOUTS")
        if not parent or not Path(parent, name).is_dir():
            pytest.skip(f"Set TRAINER_CHECKOUTS to a folder that has a checkout named {name}.")
        return Path(parent, name).resolve()

    return find

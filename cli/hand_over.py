"""Carries out `copy` and `args`: the commands that take a blend to another place."""

import shlex
import sys
import time
from argparse import Namespace

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import print_json, say, say_arguments, short_path, tell
from tokenblend.tools import copy as copying
from tokenblend.tools.args import arguments_for
from tokenblend.wording import counted, short_bytes

_LINE_EVERY_SECONDS = 10


def copy(arguments: Namespace) -> int:
    shown_at = time.monotonic()

    def show(so_far: copying.Copied) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _LINE_EVERY_SECONDS:
            shown_at, done = time.monotonic(), so_far.sent_bytes + so_far.kept_bytes
            print(f"copying: {short_bytes(done)} of {short_bytes(so_far.size_bytes)}", file=sys.stderr, flush=True)

    copied = copying.copy(as_location(arguments.dir), as_location(arguments.dest), arguments.count_rows, show)
    if arguments.json:
        print_json(copied)
    else:
        dest = short_path(copied.dest)
        kept = f" {short_bytes(copied.kept_bytes)} were there already." if copied.kept_bytes else ""
        say(
            f"Version {copied.version} is in {dest}: {counted(copied.files, 'file')}, "
            f"{short_bytes(copied.size_bytes)}, all checked.{kept}"
        )
        say(f"The folder can be moved. `tokenblend args {shlex.quote(dest)}` prints the trainers' arguments.")
    tell("warning", copied.warnings)
    return 0


def args(arguments: Namespace) -> int:
    found = arguments_for(as_location(arguments.dir), arguments.trainer)
    if arguments.json:
        print_json(found)
    elif arguments.trainer:
        texts = [f"# Stage {stage.name}\n{stage.trainer_arguments[arguments.trainer]}" for stage in found.stages]
        say("\n\n".join(texts or found.trainer_arguments.values()))
    else:
        say(f"Version {found.version}.")
        stages = {f", stage {stage.name}": stage.trainer_arguments for stage in found.stages}
        for stage, by_trainer in (stages | {"": found.trainer_arguments}).items():
            for name, text in by_trainer.items():
                say_arguments(name + stage, text)
    tell("warning", found.warnings)
    return 0

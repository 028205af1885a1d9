"""Defines the commands and their flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tokenblend.errors import BlendFileError
from tokenblend.wording import did_you_mean

_JOBS = {
    "Prepare a blend": {
        "init": "look at data and write a blend file for it",
        "plan": "show what a run would read and write",
        "run": "prepare blends and publish them",
        "args": "print what to give a trainer, for where a folder lies now",
    },
    "Check it": {
        "inspect": "show documents and their masks, before a run or after it",
        "verify": "check a blend's bytes against its manifest",
        "diff": "compare two versions: weights, inputs, options and documents",
        "trace": "find the file and row behind a step, a sample or a token",
    },
    "Find good weights": {
        "sweep": "prepare many weightings of a blend, which share their tokens",
        "fit": "propose weights from the losses of small runs",
    },
    "Move, join and free data": {
        "copy": "make a self-contained copy of a version, to move or hand over",
        "merge": "join Megatron datasets",
        "gc": "free what no published blend uses",
    },
    "Share a run's work among the jobs of a cluster": {
        "tokenize": "tokenize one rank's share, for a later run",
        "annotate": "compute one rank's share of the teacher's predictions",
    },
    "Schedule and watch runs in Prefect": {
        "serve": "run a Prefect server, its UI, and a deployment per blend",
        "deploy": "create a deployment per blend on an existing Prefect server",
    },
}
_SUMMARIES = {name: summary for commands in _JOBS.values() for name, summary in commands.items()}
_VERBOSE = "leave out no row or warning; show Prefect's log and tracebacks"


class _Parser(argparse.ArgumentParser):
    """Raises a mistake as any other is raised, with the nearest flag in place of the whole usage."""

    def error(self, message: str) -> NoReturn:
        raise BlendFileError(f"{message}\nSee `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments, unknown = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("-")):
            self.error(
                f"unknown flag {flag}. {did_you_mean(flag, re.findall(r'--[a-z-]+', self.format_usage()), 'flags')}"
            )
        if unknown:
            self.error(f"too many arguments: {' '.join(unknown)}")
        return arguments, []


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"expected a whole number of {least} or more, not {text!r}")
        return int(text)

    return whole_number


def _steps(text: str) -> list[int]:
    return [_at_least(1)(word.strip()) for word in text.split(",")]


def _trust_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--trust-code", action="store_true", help="let a blend from a URL, or a version's recorded config, run code"
    )


def _blend_arguments(command: argparse.ArgumentParser, several: bool = False) -> None:
    name, count = ("blends", "*") if several else ("blend", "?")
    command.add_argument(name, nargs=count, metavar="BLEND", help="a blend file, or the name of a shipped blend")
    command.add_argument("--config", metavar="FILE", help="the same as BLEND, as ModelOpt spells it")
    _trust_argument(command)
    keys = command.add_argument_group("in place of the blend file's keys")
    keys.add_argument("--target-tokens", metavar="N", help="the budget, such as 10B")
    keys.add_argument("--target-documents", metavar="N", help="the budget in documents, in place of that")
    keys.add_argument("--tokenizer", metavar="NAME", help="a Hub id, a folder or a tokenizer.json")
    keys.add_argument("--output-dir", metavar="URL", help="where to publish: a path or a URL")
    keys.add_argument(
        "--store", metavar="URL", help="default: $TOKENBLEND_STORE, else tokenblend-store beside the output"
    )


def _worker_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--workers", metavar="N", help="processes; default: one per usable CPU")
    command.add_argument(
        "--only", action="append", default=[], metavar="NAME", help="just this source; may be repeated"
    )


def _sweep_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--variants", type=_at_least(1), metavar="N", help="sweep N in all: the blend's own weights, and draws"
    )
    command.add_argument(
        "--weights", metavar="FILE", help="sweep the rows of this table: a name, then a weight per source"
    )


def _draw_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--around", metavar="FILE", help="draw the new variants around this proposal, such as fitted.yaml"
    )
    command.add_argument(
        "--sweep-seed", type=_at_least(0), metavar="N", help="for the weightings; default: the blend's seed"
    )


def _rank_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--rank", type=_at_least(0), metavar="I", help="default: from Slurm, MPI or torchrun")
    command.add_argument(
        "--world-size", type=_at_least(1), metavar="N", help="how many ranks there are; default: likewise"
    )


def _trace_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("dir", metavar="DIR", help="an output folder, or the version that was trained on")
    command.add_argument("--full", action="store_true", help="do not shorten the texts")
    step = command.add_argument_group("a Megatron step", "Give the values that the trainer had.")
    step.add_argument("--step", type=_at_least(1), metavar="N", help="the iteration in its log, from 1")
    step.add_argument(
        "--consumed-samples", type=_at_least(1), metavar="N", help="in place of --step, if the batch size has changed"
    )
    step.add_argument("--seq-length", type=_at_least(1), metavar="S", help="default: `trainer.seq_length`")
    step.add_argument("--global-batch-size", type=_at_least(1), metavar="G")
    step.add_argument("--train-samples", type=_at_least(1), metavar="N", help="or --train-iters times the batch size")
    step.add_argument("--seed", type=_at_least(0), help="Megatron's (default: 1234), or with --sample that of `load`")
    step.add_argument("--split", help="for a run on data_blend.txt; default: the arguments that `run` printed")
    step.add_argument("--per-split", action="store_true", default=None, help="for a run on per_split.json")
    step.add_argument("--mid-level-dataset-surplus", type=float, metavar="SHARE", help="default: 0.005")
    step.add_argument(
        "--phase-transition-iterations", type=_steps, metavar="A,B", help="with stages; default: what `run` printed"
    )
    sample = command.add_argument_group(
        "a sample of tokenblend.load", "It takes --seq-length, --seed and --validation."
    )
    sample.add_argument("--sample", type=_at_least(0), metavar="N", help="its index in the dataset, from 0")
    document = command.add_argument_group("a document of a source")
    document.add_argument("--source", metavar="NAME")
    document.add_argument("--document", type=_at_least(0), metavar="K", help="from 0, over all of the source's parts")
    document.add_argument("--validation", action="store_true", default=None, help="look in the validation data")
    export = command.add_argument_group("a position in an export")
    export.add_argument("--export", metavar="FILE", help="such as llmc/blend_train_000001.bin")
    export.add_argument("--offset", type=_at_least(0), metavar="N", help="a token of that file, from 0")
    export.add_argument("--length", type=_at_least(1), metavar="N", help="tokens from --offset on (default: 1)")
    export.add_argument("--row", type=_at_least(0), metavar="N", help="a row of a Parquet file, from 0")


def _fit_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "weights", metavar="WEIGHTS.csv", help="a row for each run: its name, then a weight per source"
    )
    command.add_argument("losses", metavar="LOSSES.csv", help="a row for each run: its name, then a value per metric")
    command.add_argument(
        "--metric", action="append", default=[], metavar="COLUMN", help="what to lower; may be repeated (default: all)"
    )
    command.add_argument("--blend", help="the blend file to extend, whose limits apply (default: that of the sweep)")
    command.add_argument(
        "--output",
        default="fitted.yaml",
        metavar="FILE",
        help="the proposal, and a page beside it (default: fitted.yaml)",
    )
    command.add_argument("--predict", metavar="WEIGHTS.csv", help="also predict the loss of each row of this table")


def _overview() -> str:
    jobs = (
        "\n".join([f"{job}:", *(f"  {name:10}{summary}" for name, summary in commands.items())])
        for job, commands in _JOBS.items()
    )
    return "\n\n".join(["Turn one YAML file of weighted sources into the files that trainers load.", *jobs])


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    command = next((word for word in words if not word.startswith("-")), None)
    if command == "help":
        return parse_arguments([*(word for word in words if word != command), "--help"])
    if command is not None and command not in _SUMMARIES:
        parser.error(f"unknown command `{command}`. {did_you_mean(command, _SUMMARIES, 'commands')}")
    return parser.parse_args(words)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tokenblend",
        usage="%(prog)s [--version] COMMAND [--help] ...",
        description=_overview(),
        epilog="To start: tokenblend init YOUR_DATA, or tokenblend run quickstart\n"
        "Exit status: 0 done, 1 a source or a check failed, 2 a wrong file or argument.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("--verbose", action="store_true", help=_VERBOSE)
    commands = parser.add_subparsers(dest="command", prog=parser.prog, help=argparse.SUPPRESS)

    def add(name: str, json: bool = True) -> argparse.ArgumentParser:
        summary = _SUMMARIES[name]
        command = commands.add_parser(name, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False)
        command.add_argument("--verbose", action="store_true", default=argparse.SUPPRESS, help=_VERBOSE)
        if json:
            command.add_argument("--json", action="store_true", help="print one JSON object to stdout")
        return command

    init = add("init")
    init.add_argument(
        "paths", nargs="+", metavar="PATH", help="a folder, file, URL, or Hub dataset as ORG/NAME[:CONFIG]"
    )
    init.add_argument("--tokenizer", help="a Hub id, a folder or a tokenizer.json; default: an open stand-in")
    init.add_argument("--output", default="blend.yaml", metavar="FILE", help="default: blend.yaml; never overwritten")

    run = add("run")
    _blend_arguments(run, several=True)
    _worker_arguments(run)
    run.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask scheduler's workers")
    run.add_argument("--force", action="store_true", help="recompute, and repair what differs")
    run.add_argument(
        "--locked",
        metavar="DIR",
        help="make that version again from its recorded inputs; a BLEND then only says where they are now",
    )

    sweep = add("sweep")
    _blend_arguments(sweep)
    _sweep_arguments(sweep)
    _draw_arguments(sweep)
    sweep.add_argument("--workers", metavar="N", help="processes; default: one per usable CPU")
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask scheduler's workers")
    sweep.add_argument("--force", action="store_true", help="recompute, and repair what differs")

    _blend_arguments(add("plan"))

    tokenize = add("tokenize")
    _blend_arguments(tokenize)
    _worker_arguments(tokenize)
    _rank_arguments(tokenize)

    annotate = add("annotate")
    _blend_arguments(annotate)
    _worker_arguments(annotate)
    _sweep_arguments(annotate)
    _draw_arguments(annotate)
    _rank_arguments(annotate)

    merge = add("merge")
    merge.add_argument("prefixes", nargs="+", metavar="PREFIX", help="a dataset's path, with or without .bin")
    merge.add_argument("--output", required=True, metavar="PREFIX", help="the joined dataset; never overwritten")

    add("verify").add_argument("dir", metavar="DIR", help="an output folder, or one of its versions")

    diff = add("diff")
    diff.add_argument("a", metavar="A", help="an output folder, a version, a stage or a copy")
    diff.add_argument("b", metavar="B", help="another")

    inspect = add("inspect")
    inspect.add_argument(
        "target", metavar="BLEND|DIR|PREFIX|FILE", help="a blend file, or what a run or another tool wrote"
    )
    inspect.add_argument(
        "--samples", type=_at_least(0), default=2, metavar="N", help="documents to show of each (default: 2)"
    )
    inspect.add_argument(
        "--tokenizer", help="to decode files that are not in a blend's folder; for BLEND, in place of its own"
    )
    inspect.add_argument(
        "--only", action="append", default=[], metavar="NAME", help="just this source of BLEND; may be repeated"
    )
    inspect.add_argument("--store", metavar="URL", help="in place of the store of BLEND")
    _trust_argument(inspect)

    _trace_arguments(add("trace"))

    _fit_arguments(add("fit"))

    copy = add("copy")
    copy.add_argument("dir", metavar="DIR", help="an output folder, a version, a stage or a copy")
    copy.add_argument("dest", metavar="DEST", help="a new folder, as a path or a URL; give it again to resume")
    copy.add_argument("--count-rows", action="store_true", help="number all rows for `trace`, however much that reads")

    args = add("args")
    args.add_argument("dir", metavar="DIR", help="an output folder, a version, a stage or a copy")
    args.add_argument(
        "--for", dest="trainer", metavar="NAME", help="print only this trainer's, bare; such as megatron, hf or axolotl"
    )

    serve = add("serve", json=False)
    serve.add_argument("blends", nargs="+", metavar="BLEND", help="a blend file, or the name of a shipped blend")
    _sweep_arguments(serve)
    _trust_argument(serve)
    serve.add_argument("--host", default="127.0.0.1", help="the connection is plain HTTP, so prefer an SSH tunnel")
    serve.add_argument("--port", type=_at_least(0), default=4200, help="default: 4200")

    deploy = add("deploy", json=False)
    deploy.add_argument("blends", nargs="+", metavar="BLEND", help="a blend file, or the name of a shipped blend")
    _sweep_arguments(deploy)
    _trust_argument(deploy)
    deploy.add_argument("--pool", "--work-pool", help="the work pool (default: the one it has, else tokenblend)")
    deploy.add_argument("--image", help="the container image, for a Docker or Kubernetes pool (default: as it is)")
    deploy.add_argument("--create-pool", action="store_true", help="create it as a process pool if it is missing")

    gc = add("gc")
    gc.add_argument("target", nargs="?", metavar="BLEND|DIR", help="names the store; all of its blends are covered")
    gc.add_argument("--store", metavar="URL", help="default: that of BLEND or DIR, else $TOKENBLEND_STORE")
    gc.add_argument("--delete", action="store_true", help="without this, nothing is changed")
    gc.add_argument(
        "--keep-versions",
        type=_at_least(1),
        metavar="N",
        help="forget all but the newest N of the named blend, or else of each",
    )
    gc.add_argument(
        "--forget",
        action="append",
        default=[],
        metavar="VERSION|DIR",
        help="forget one version, or all of a deleted output folder",
    )
    gc.add_argument("--drop-chunks", action="store_true", help="keep merged data only; new weights will tokenize again")
    gc.add_argument(
        "--drop-predictions", action="store_true", help="also free a teacher's predictions that no kept version has"
    )
    gc.add_argument("--drop-scores", action="store_true", help="also free scores that no kept version defines")
    gc.add_argument("--wait", type=_at_least(0), default=0, metavar="SECONDS", help="how long to wait for runs to end")
    return parser


def as_location(path: str) -> str:
    """Make a path or URL from the command line absolute."""
    from tokenblend.spec.loading import absolute

    return absolute(path, os.getcwd())

"""Carries out `trace`: checks which place the flags name, and prints the documents that are there."""

import bisect
import itertools
import textwrap
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import print_json, say, tell
from tokenblend.errors import BlendFileError
from tokenblend.export.formats.megatron import advised_split, advised_surplus, phase_samples, seed_of, stage_steps
from tokenblend.export.formats.megatron_order import DEFAULT_SURPLUS, MegatronRun
from tokenblend.export.trainers import main_outputs
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Trainer
from tokenblend.store.manifest import open_stages, open_version
from tokenblend.tools.trace import (
    Trace,
    TracedDocument,
    Version,
    trace_document,
    trace_loaded,
    trace_row,
    trace_samples,
    trace_tokens,
)
from tokenblend.wording import counted

_SHOWN_CHARACTERS = 200
_RUN_FLAGS = ("seq_length", "global_batch_size", "train_samples", "seed", "split", "per_split")
_FLAGS = {
    "step": ("step", "consumed_samples", *_RUN_FLAGS, "mid_level_dataset_surplus", "phase_transition_iterations"),
    "sample": ("sample", "seq_length", "seed", "validation"),
    "document": ("source", "document", "validation"),
    "export": ("export", "offset", "length", "row"),
}
_SHARED_FLAGS = ("seq_length", "seed", "validation")
_EXCLUSIVE = (("step", "consumed_samples"), ("split", "per_split"), ("offset", "row"), ("length", "row"))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(arguments: Namespace, names: Iterable[str]) -> list[str]:
    return [_flag(name) for name in names if getattr(arguments, name) is not None]


def _require(arguments: Namespace, *names: str, why: str) -> None:
    if not _given(arguments, names):
        raise BlendFileError(f"Give {' or '.join(map(_flag, names))}: {why}.")


def _kind_of_place(arguments: Namespace) -> str:
    given = [name for names in _FLAGS.values() for name in names if getattr(arguments, name) is not None]
    first = next((name for name in given if name not in _SHARED_FLAGS), None)
    if not first:
        raise BlendFileError(
            "Say what to trace: --step N, or --sample N, or --source NAME --document K, or --export FILE --offset N."
        )
    kind = next(kind for kind, names in _FLAGS.items() if first in names)
    with_others = [_flag(first), *(_flag(name) for name in given if name not in _FLAGS[kind])]
    for flags in (with_others, *(_given(arguments, pair) for pair in _EXCLUSIVE)):
        if len(flags) > 1:
            raise BlendFileError(f"{flags[0]} does not go with {flags[1]}. Give one of them.")
    return kind


def _seq_length(arguments: Namespace, trainer: Trainer) -> int:
    if not (seq_length := arguments.seq_length or trainer.seq_length):
        raise BlendFileError("Give --seq-length: the blend has no `trainer.seq_length`.")
    return seq_length


def _megatron_run(arguments: Namespace, version: Version, trainer: Trainer) -> MegatronRun:
    seq_length, sources = _seq_length(arguments, trainer), version.manifest.sources
    seed = seed_of(trainer) if arguments.seed is None else arguments.seed
    surplus = arguments.mid_level_dataset_surplus
    if surplus is None:
        surplus = advised_surplus(sources, trainer)
    if seed >= 2**32:
        raise BlendFileError(f"--seed {seed}: Megatron's seeds are below 2^32.")
    if not 0 <= surplus < 1000:
        raise BlendFileError(f"--mid-level-dataset-surplus {surplus}: expected a share such as {DEFAULT_SURPLUS}.")
    split = arguments.split if _given(arguments, ("split", "per_split")) else advised_split(sources, trainer)
    return MegatronRun(seq_length, arguments.train_samples, seed, split, surplus)


def _require_megatron(version: Version, blend: Blend) -> None:
    """Every run has Megatron's files, but no other trainer reads them in its order."""
    exports = next(iter(open_stages(*version).values()))[1].exports
    if not any(name.startswith("megatron") for name in main_outputs(blend, exports)):
        raise BlendFileError(
            "--step follows Megatron's order, and this blend has no `megatron` in its `outputs`. For a sample of "
            "`tokenblend.load` give --sample N, and for an export --export FILE with --row N or --offset N."
        )


def _step(arguments: Namespace, url: str) -> Trace:
    _require(arguments, "step", "consumed_samples", why="both are in Megatron's log")
    version = Version(*open_version(url))
    blend = version.spec().blend
    _require_megatron(version, blend)
    arguments.global_batch_size = arguments.global_batch_size or blend.trainer.global_batch_size
    has_printed_size = version.manifest.stages or (blend.outputs.megatron_logits and not version.manifest.stage)
    if has_printed_size and blend.trainer.seq_length and arguments.global_batch_size == blend.trainer.global_batch_size:
        printed = sum(map(len, phase_samples(blend, version.manifest.sources).values()))
        arguments.train_samples = arguments.train_samples or printed
    _require(arguments, "global_batch_size", why="it is the number of samples in a step")
    _require(arguments, "train_samples", why="the run's length decides its order (--train-iters times the batch size)")
    size, total = arguments.global_batch_size, arguments.train_samples
    stop = arguments.consumed_samples or arguments.step * size
    if not size <= stop <= total:
        raise BlendFileError(
            f"That step would take samples {stop - size:,} to {stop - 1:,}, and the run has 0 to "
            f"{total - 1:,}. Check the step, --global-batch-size and --train-samples."
        )
    phase = range(total)
    if version.manifest.stages:
        version, phase = _phase(arguments, version, blend, stop - size)
    elif arguments.phase_transition_iterations:
        raise BlendFileError("--phase-transition-iterations goes with a folder that has stages. Give that as DIR.")
    elif version.manifest.stage:
        note = "The step and --train-samples count within this stage. For those of a run in phases, give the folder"
        tell("note", [f"{note} that has all stages."])
    run = replace(_megatron_run(arguments, version, blend.trainer), train_samples=len(phase))
    return trace_samples(version, run, range(stop - size - phase.start, stop - phase.start))


def _phase(arguments: Namespace, version: Version, blend: Blend, sample: int) -> tuple[Version, range]:
    """Find the stage that has a sample of the run, and all its samples. Megatron starts each phase as a new run."""
    stages, size = open_stages(*version), arguments.global_batch_size
    printed = list(itertools.accumulate(stage_steps(blend).values()))[:-1]
    steps = arguments.phase_transition_iterations or printed
    bounds = [0, *(step * size for step in steps), arguments.train_samples]
    if len(steps) != len(stages) - 1 or bounds != sorted(set(bounds)):
        raise BlendFileError(
            f"This blend has {counted(len(stages), 'stage')}. Give --phase-transition-iterations as Megatron had it: "
            "the last step of each stage but the last, in order, and before the run's end. Or give DIR/stages/NAME, "
            "and count within that stage."
        )
    number = bisect.bisect_right(bounds, sample) - 1
    name, samples = list(stages)[number], range(bounds[number], bounds[number + 1])
    first, last = samples.start // size + 1, samples.stop // size
    tell("note", [f"Steps {first:,} to {last:,} are stage {name}. Samples and --train-samples below count within it."])
    return Version(*stages[name]), samples


def _sample(arguments: Namespace, url: str) -> Trace:
    version = Version.open(url)
    split, seq_length = (
        "valid" if arguments.validation else "train",
        _seq_length(arguments, version.spec().blend.trainer),
    )
    return trace_loaded(version, split, seq_length, arguments.seed, arguments.sample)


def _document(arguments: Namespace, url: str) -> Trace:
    version = Version.open(url)
    _require(arguments, "source", why="each source numbers its own documents")
    _require(arguments, "document", why="a number, from 0")
    return trace_document(version, arguments.source, "valid" if arguments.validation else "train", arguments.document)


def _export(arguments: Namespace, url: str) -> Trace:
    version = Version.open(url)
    _require(arguments, "export", why="the exported file that the position is in")
    _require(arguments, "offset", "row", why="a position in the file, from 0")
    if arguments.row is not None:
        return trace_row(version, arguments.export, arguments.row)
    return trace_tokens(version, arguments.export, range(arguments.offset, arguments.offset + (arguments.length or 1)))


def _as_arguments(run: MegatronRun) -> str:
    blend = f"data_blend.txt, --split {run.split}" if run.split else "per_split.json"
    return (
        f"{blend} --seq-length {run.seq_length} --train-samples {run.train_samples} --seed {run.seed} "
        f"--mid-level-dataset-surplus {run.surplus}"
    )


def _show(traced: TracedDocument, in_full: bool) -> None:
    say(f"  {traced.id}  {traced.source}: {traced.place}")
    say(f"    document {traced.document}, tokens {traced.start:,} to {traced.stop - 1:,} of {traced.tokens:,}")
    text = traced.text if in_full else " ".join(traced.text.split())
    if not in_full and len(text) > _SHOWN_CHARACTERS:
        text = text[:_SHOWN_CHARACTERS] + " \u2026"
    say(textwrap.indent(text, "    | ", lambda _: True))


def trace(arguments: Namespace) -> int:
    follow = {"step": _step, "sample": _sample, "document": _document, "export": _export}[_kind_of_place(arguments)]
    found = follow(arguments, as_location(arguments.dir))
    if arguments.json:
        print_json(found)
        return 0
    say(f"Version {found.version}, {'training' if found.split == 'train' else 'validation'} data.")
    if found.megatron:
        say(f"This holds if Megatron ran with {_as_arguments(found.megatron)}.")
    is_alone = not found.megatron and len(found.samples[0].documents) == 1
    for sample in found.samples:
        say("" if sample.sample is None else f"\nSample {sample.sample}")
        for document in sample.documents:
            _show(document, arguments.full or is_alone)
    say("\nTo leave a document out of the blend, list its id (before the source's name) under `exclude:`.")
    return 0

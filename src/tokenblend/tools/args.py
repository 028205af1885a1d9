"""Gives the trainers' arguments for a version, where it lies now. It writes nothing."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.export.formats.advice import is_withheld, snippets_of
from tokenblend.export.formats.megatron import stage_steps, with_phases
from tokenblend.export.trainers import arguments_by_output, carries_masks, trainer_arguments
from tokenblend.fs.checksums import DamagedFile, check_size
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import load_spec
from tokenblend.spec.model import Blend
from tokenblend.store.copies import PATH_LISTS
from tokenblend.store.layout import CURRENT, STAGES
from tokenblend.store.manifest import (
    Manifest,
    check_own_files,
    describe_stray,
    open_stages,
    open_version,
    repair_advice,
    stray_shards,
)
from tokenblend.tools.stored_files import lies_within, store_problem, token_files
from tokenblend.versions.warnings import loading_problems, worst_first
from tokenblend.wording import did_you_mean


@dataclass(frozen=True)
class StageArguments:
    name: str
    trainer_arguments: dict[str, str]


@dataclass(frozen=True)
class Arguments:
    version: str
    trainer_arguments: dict[str, str]
    stages: list[StageArguments]
    warnings: list[str]


def arguments_for(url: str, trainer: str | None = None) -> Arguments:
    """Give every trainer's arguments and warnings, or only those of the one that is named."""
    parent, _, name = url.rpartition("/")
    if name == CURRENT and Folder(parent).pointer(CURRENT):  # the next run moves that link, also under a trainer
        url = parent
    folder, manifest = open_version(url)
    whole_run = _whole_run(url, folder, manifest)
    by_stage = {}
    warnings: list[str] = []
    trainers: list[str] = []
    for name, (stage_folder, stage) in open_stages(folder, manifest).items():
        _check_files(stage_folder, stage)
        blend = _blend_of(stage_folder, stage)
        output = None
        if trainer is None:
            by_stage[name] = trainer_arguments(stage, blend, redact(stage_folder.url))
        else:
            snippets = _snippets(stage, blend, redact(stage_folder.url))
            trainers += snippets
            if trainer not in snippets:  # by default, only a stage with masks has `hf`
                continue
            output, text = snippets[trainer]
            if is_withheld(text):  # raised, or `$(…)` would take the reason for arguments
                raise DataError("\n".join(line.removeprefix("# ") for line in text.splitlines()))
            by_stage[name] = {trainer: text}
        warnings += _warnings(stage_folder, stage, blend, output)
        if whole_run:
            by_stage[name] = with_phases(by_stage[name], whole_run)
        elif stage_steps(blend) and blend.outputs.megatron and output in (None, "megatron"):
            warnings.append(
                f"This is stage {stage.stage} alone, which does not know the later ones, so Megatron's phase flags are "
                "left out. Give the folder that has all stages."
            )
    if trainer is not None and not by_stage:
        hint = did_you_mean(trainer, dict.fromkeys(trainers), "trainers")
        raise BlendFileError(f"This blend has no arguments for `{trainer}`. {hint}")
    own = by_stage.pop("", {})
    stages = [StageArguments(*stage) for stage in by_stage.items()]
    return Arguments(manifest.version, own, stages, list(dict.fromkeys(map(redact, warnings))))


def _snippets(manifest: Manifest, blend: Blend, folder: str) -> dict[str, tuple[str, str]]:
    """Give the output that each trainer reads, and its text."""
    by_output = arguments_by_output(manifest, blend, folder)
    return {name: (output, text) for output in by_output for name, text in snippets_of(by_output[output]).items()}


def _blend_of(version: Folder, manifest: Manifest) -> Blend:
    check_own_files(version, manifest, "config.yaml", *PATH_LISTS)
    return load_spec(version.path("config.yaml")).blend


def _whole_run(url: str, folder: Folder, manifest: Manifest) -> Blend | None:
    """Find the blend that lists all stages: the version's own, or that of DIR for DIR/stages/NAME."""
    parent = url.rpartition(f"/{STAGES}/")[0]
    if manifest.stage and parent:
        with contextlib.suppress(DataError):
            run_folder, run = open_version(parent)
            if any(stage.version == manifest.version for stage in run.stages):
                return _blend_of(run_folder, run)
    return _blend_of(folder, manifest) if manifest.stages else None


def _check_files(folder: Folder, manifest: Manifest) -> None:
    """Check names and sizes only: it is quick, and finds a move that was cut short."""
    problem = store_problem(manifest)
    if problem:
        raise DataError(problem)
    try:
        for holder, files in ((folder, manifest.files), (Folder(manifest.store), token_files(manifest))):
            for name, expected in files.items():
                check_size(holder, name, expected)
    except DamagedFile as error:
        raise DataError(f"{error} {repair_advice(folder)}") from None
    strays = stray_shards(folder, manifest)
    if strays:
        raise DataError(f"{describe_stray(redact(folder.path(strays[0])))} Remove it.")


def _warnings(folder: Folder, manifest: Manifest, blend: Blend, output: str | None) -> Iterator[str]:
    is_for_megatron = blend.outputs.megatron and (output or "megatron").startswith("megatron")
    if not manifest.is_copy and is_for_megatron and not lies_within(folder.url, blend.output_dir):
        yield (
            f"This folder was published as {blend.output_dir}, and its tokens did not come with it: Megatron will "
            f"read them from {manifest.store}. `tokenblend copy` makes a folder that holds everything."
        )
    problems = loading_problems(manifest, blend.model_copy(update={"output_dir": folder.url}), of_all_outputs=True)
    for concern in worst_first(problems):  # one that names no output is about those without masks
        if not output or concern.output == output or not (concern.output or carries_masks([output])):
            yield concern.text

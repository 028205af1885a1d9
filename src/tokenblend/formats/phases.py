"""Megatron's flags for training in stages. It saves and exits at each transition, and is started again on the next."""

import itertools
from collections.abc import Iterator

from tokenblend.formats.megatron_arguments import LOSS_PER_SOURCE, holds_out
from tokenblend.formats.obstacles import is_withheld
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Trainer


def _batch_size(trainer: Trainer) -> int | None:
    if not trainer.seq_length or not trainer.model_fields_set & {"global_batch_size", "world_size", "batch_size"}:
        return None
    return trainer.global_batch_size or trainer.world_size * trainer.batch_size


def stage_steps(blend: Blend) -> dict[str, int]:
    """Count each stage's steps, rounded down so that none outruns its data. Empty unless `trainer` has the batch."""
    if not (batch := _batch_size(blend.trainer)):
        return {}
    step_tokens = batch * (blend.trainer.seq_length or 1)
    return {stage.name: max(1, stage.target_tokens // step_tokens) for stage in blend.stages or []}


def with_phases(arguments: dict[str, str], blend: Blend) -> dict[str, str]:
    """Add the phase flags to one stage's arguments. They are the same in every stage."""
    if not (ends := list(itertools.accumulate(stage_steps(blend).values()))):
        return arguments
    batch = _batch_size(blend.trainer) or 1
    flags = f"--seq-length {blend.trainer.seq_length} --global-batch-size {batch} --train-samples {ends[-1] * batch}"
    flags += f" --phase-transition-iterations {','.join(map(str, ends[:-1]))}" if ends[:-1] else ""
    phased = [name for name in ("megatron", LOSS_PER_SOURCE) if name in arguments and not is_withheld(arguments[name])]
    return arguments | {name: f"{arguments[name]} {flags}" for name in phased}


def phase_problems(spec: Spec) -> Iterator[str]:
    blend = spec.blend
    has_validation = any(source.entry.validation for source in spec.sources.values())
    if blend.outputs.megatron and holds_out(blend.trainer.split) and not has_validation:
        yield "Megatron's --split validates each stage on other text. Add `validation` to compare losses across stages."
    step_tokens = (_batch_size(blend.trainer) or 0) * (blend.trainer.seq_length or 0)
    for stage in blend.stages or []:
        if stage.target_tokens < step_tokens:
            yield (
                f"Stage {stage.name} has {stage.target_tokens:,} tokens and one step takes {step_tokens:,}, so that "
                "step repeats them. Raise its `target_tokens`."
            )

"""Gives the text to paste into each trainer of a version's outputs, and finds what would stop or mislead one."""

from collections.abc import Collection

from tokenblend.errors import DataError
from tokenblend.export.formats.advice import Obstacle, Problem, withheld
from tokenblend.export.formats.format import PublishedExport, export_format, format_class
from tokenblend.export.formats.megatron import megatron_arguments, megatron_problems
from tokenblend.fs.filesystems import protocol_of
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Trainer
from tokenblend.store.manifest import Manifest

LOAD = "load"
"""Stands among the outputs for `tokenblend.load`, which reads what every run makes."""


def problems_by_output(manifest: Manifest, blend: Blend, folder: str) -> dict[str, list[Problem]]:
    """Check each output of a version that lies in, or below, `folder`."""
    problems: dict[str, list[Problem]] = {}
    protocol = protocol_of(folder)
    if blend.outputs.megatron and manifest.sources and manifest.has_token_output:
        problems["megatron"] = list(megatron_problems(manifest, blend.trainer))
    for name, export in manifest.exports.items():
        format = export_format(blend, name)
        problems[name] = [*problems.get(format.adds_to or "", []), *format.problems(blend.trainer, export.shards)]
        if protocol not in format.protocols:
            reason = (
                f"The trainers of {name} cannot read {protocol}://. Bring the blend to a disk with "
                "`tokenblend copy DIR DEST`."
            )
            problems[name].append(Obstacle(reason, until_copied=True))
    if manifest.teacher and manifest.sources:
        problems[LOAD] = []
    return problems


def refuse_useless_outputs(manifest: Manifest, blend: Blend) -> None:
    """Stop if no trainer can load an output that the blend asks for. The default `outputs` asks for none."""
    if "outputs" not in blend.model_fields_set:
        return
    part = f" in stage {manifest.stage}" if manifest.stage else ""
    reasons = [
        f"No trainer could use the `{name}` output{part}. {problem.reason}"
        for name, problems in problems_by_output(manifest, blend, blend.output_dir).items()
        for problem in problems
        if isinstance(problem, Obstacle) and problem.makes_output_useless
    ]
    if reasons:
        raise DataError("\n".join(reasons))


def main_outputs(blend: Blend, exports: Collection[str]) -> list[str]:
    """Name the outputs that a run speaks of. What it adds for a mask or a teacher takes the default's place."""
    asked = ["megatron", *exports] if blend.outputs.megatron else list(exports)
    extended = {format_class(name).adds_to for name in exports}
    asked = [name for name in asked if name not in extended]
    if "outputs" not in blend.model_fields_set:
        return [*exports, LOAD] if blend.teacher else list(exports) or asked
    if blend.teacher and not any(format_class(name).carries_teacher for name in exports):
        return [*asked, LOAD]
    return asked


def carries_masks(outputs: Collection[str]) -> bool:
    """Tell whether any trainer gets the loss masks. If none does, every token is trained on."""
    return any(name == LOAD or (name != "megatron" and format_class(name).carries_masks()) for name in outputs)


def trainer_arguments(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    """Give the text to paste into each trainer of each output or, if that would fail, the reason and the fix."""
    by_output = arguments_by_output(manifest, blend, version_folder)
    return {entry: text for entries in by_output.values() for entry, text in entries.items()}


def arguments_by_output(manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, dict[str, str]]:
    arguments: dict[str, dict[str, str]] = {}
    for output, problems in problems_by_output(manifest, blend, version_folder).items():
        obstacles = [problem for problem in problems if isinstance(problem, Obstacle)]
        for entry, text in _unchecked_arguments(output, manifest, blend, version_folder).items():
            reasons = [obstacle.reason for obstacle in obstacles if obstacle.rules_out(entry)]
            arguments.setdefault(output, {})[entry] = withheld(*reasons) if reasons else text
    return arguments


def _unchecked_arguments(output: str, manifest: Manifest, blend: Blend, version_folder: str) -> dict[str, str]:
    if output == "megatron":
        return megatron_arguments(manifest, version_folder, blend.trainer)
    if output == LOAD:
        return {LOAD: _distillation_loop(version_folder, blend.trainer)}
    format = export_format(blend, output)
    export = PublishedExport(version_folder, manifest.exports[output], manifest.tokenizer, blend, manifest.sources)
    text = format.trainer_arguments(export)
    if format.adds_to:
        text = f"{_unchecked_arguments(format.adds_to, manifest, blend, version_folder)[format.adds_to]} {text}"
    return {output: text, **format.other_arguments(export)}


def _distillation_loop(version_folder: str, trainer: Trainer) -> str:
    return f"""\
# Python that distils the teacher into `model`. Each document must attend only to itself, as it did for the teacher:
# keep position_ids and use_cache=False, and give no attention_mask. Flash attention also needs a batch size of 1.
import tokenblend, torch
train = tokenblend.load({version_folder!r}, seq_length={trainer.seq_length})
optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
for batch in torch.utils.data.DataLoader(train, batch_size={trainer.batch_size}):
    inputs = {{name: batch[name].to(model.device) for name in ("input_ids", "position_ids")}}
    tokenblend.distillation_loss(model(**inputs, use_cache=False).logits, batch).backward()
    optimizer.step()
    optimizer.zero_grad()"""

"""The arguments of Megatron-LM, Megatron-Bridge, ModelOpt and GPT-NeoX, and what would hang, crash or slow them."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from tokenblend.export.formats.advice import Obstacle, Problem, hydra_value, is_withheld, safe_names, yaml_lines
from tokenblend.export.formats.megatron_order import DEFAULT_SEED, DEFAULT_SURPLUS, MegatronRun
from tokenblend.fs.filesystems import is_local, protocol_of
from tokenblend.limits import LIMITS
from tokenblend.spec.checked import Spec
from tokenblend.spec.model import Blend
from tokenblend.spec.outputs import Trainer
from tokenblend.store.keys import parts_key
from tokenblend.store.manifest import Manifest, SourceRecord
from tokenblend.wording import counted, short_bytes, some_of

_MODELOPT_SPLIT = "99,1,0"
_MOST_PREFIXES, _MOST_NEOX_PREFIXES = 32_766, 254
_PREFIXES_PER_1024_FILES = 110
_COPY = "`tokenblend copy DIR DEST`"
LOSS_PER_SOURCE, BRIDGE, MODELOPT, NEOX = "megatron_loss_per_source", "megatron_bridge", "modelopt", "gpt_neox"
_ALL_FOR_TRAINING = "100,0,0"
_S3_FLAGS = ["--no-mmap-bin-files", "--object-storage-cache-path", "idx-cache", "--data-cache-path", "data-cache"]


def split_hangs(split: str, sequences: int) -> bool:
    """Tell whether --split leaves a part empty, on which Megatron loops for ever. It cuts at rounded fractions."""
    shares = [float(share) for share in split.split(",")]
    fractions = [share / sum(shares) for share in shares]
    ends = [round(end * sequences) for end in itertools.accumulate(fractions, initial=0.0)]
    return any(share and start == end for share, (start, end) in zip(shares, itertools.pairwise(ends), strict=True))


def megatron_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    yield from _split_problems(manifest, trainer)
    yield from _short_prefixes(manifest, trainer)
    yield from _many_prefixes(manifest)
    yield from _storage_problems(manifest, trainer)
    if manifest.ends_in_pad:
        yield Obstacle(
            f"{some_of(manifest.ends_in_pad)} ends documents with the pad token, which Megatron replaces by id 0 and "
            "does not train on. Change `eod_token`, or use a tokenizer whose EOS is that token."
        )


def _split_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    if hanging := _hanging_sources(manifest, _MODELOPT_SPLIT):
        yield Obstacle(
            f"{hanging}, and ModelOpt's distill.py hangs on 50 or fewer, since it always splits them "
            f"{_MODELOPT_SPLIT}. Join small sources, as in `path: [a.jsonl, b.jsonl]`, or leave them out.",
            (MODELOPT,),
        )
    if has_validation(manifest.sources):
        if trainer.split:
            yield "Megatron takes no --split beside the validation set that `validation` makes. Remove `trainer.split`."
        return
    yield Obstacle("GPT-NeoX insists on validation data, and there is none. Add `validation: {tokens: 1M}`.", (NEOX,))
    if trainer.split and (hanging := _hanging_sources(manifest, trainer.split)):
        yield Obstacle(
            f"{hanging}, so Megatron would hang with --split {trainer.split}: one split would be empty. Remove "
            "`trainer.split`, and add `validation` if you want some."
        )


def _hanging_sources(manifest: Manifest, split: str) -> str:
    return some_of(
        f"{source.name} has {counted(source.counts.documents, 'document')}"
        for source in manifest.sources
        if any(split_hangs(split, part.sequences) for part in source.train)
    )


def _short_prefixes(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    length = trainer.seq_length or 1
    fix = "Give it more, or leave it out."
    for source in manifest.sources:
        for kind, parts in (("training", source.train), ("validation", source.valid)):
            if not parts:
                continue
            tokens = min(part.tokens for part in parts)
            size = f"{source.name} has {counted(tokens, f'{kind} token')}"
            if tokens == 1:
                yield Obstacle(f"{size}, on which Megatron aborts. {fix}")
            elif tokens <= length:
                yield f"{size}, no more than one sequence, so Megatron repeats its text within a sample. {fix}"
    # Under --full-validation, a process that gets no sample of some validation set raises RuntimeError.
    needed = trainer.world_size * length + 1
    short = [source.name for source in manifest.sources if any(part.tokens < needed for part in source.valid)]
    if short:
        yield Obstacle(
            f"For a loss per source, Megatron needs {needed:,} validation tokens of each source (a sample for each "
            f"process). These have fewer: {some_of(short)}. Raise `validation`.",
            (LOSS_PER_SOURCE,),
        )


def _many_prefixes(manifest: Manifest) -> Iterator[Problem]:
    prefixes = max(len(manifest.weighted_prefixes(split)) for split in ("train", "valid"))
    too_many = f"prefixes, and this blend has {prefixes:,}. Join sources with a glob."
    if prefixes > _MOST_PREFIXES:
        yield Obstacle(f"Megatron takes at most {_MOST_PREFIXES:,} {too_many}")
        return
    if prefixes > _MOST_NEOX_PREFIXES:
        yield Obstacle(f"GPT-NeoX takes at most {_MOST_NEOX_PREFIXES} {too_many}", (NEOX,))
    if prefixes > _PREFIXES_PER_1024_FILES:
        yield (
            f"Megatron keeps 9 files open for each of the {prefixes} prefixes. Run `ulimit -n "
            f"{9 * prefixes + 1024}` before it."
        )


def _storage_problems(manifest: Manifest, trainer: Trainer) -> Iterator[Problem]:
    if has_spaces(manifest):
        yield (
            "The store's path has a space, and Megatron splits data_blend.txt on spaces. Use the printed arguments, "
            "which do without that file, or another --store."
        )
    protocol, fix = protocol_of(manifest.store), f"Bring the blend to a disk with {_COPY}."
    if protocol == "s3":
        yield _s3_reads(manifest, trainer)
        for entry, name in ((MODELOPT, "ModelOpt's distill.py"), (NEOX, "GPT-NeoX")):
            yield Obstacle(f"{name} reads local files only. {fix}", (entry,), until_copied=True)
    elif protocol != "file":
        yield Obstacle(f"Megatron cannot read {protocol}:// prefixes. {fix}", until_copied=True)


def _s3_reads(manifest: Manifest, trainer: Trainer) -> str:
    """Warn of Megatron's S3 reader. It keeps one block of each .bin, and a sample's documents lie all over the file."""
    length, fetched_bytes = trainer.seq_length or 4096, 0.0
    for weight, source, part in manifest.weighted_parts("train"):
        share_missed = max(0.0, 1 - LIMITS.megatron_s3_read_bytes / (part.tokens * np.dtype(source.dtype).itemsize))
        documents = 1 + length * part.sequences / part.tokens
        fetched_bytes += weight * documents * share_missed * LIMITS.megatron_s3_read_bytes
    cost = (
        f"would fetch about {short_bytes(fetched_bytes)} for each sample of {length:,} tokens"
        if fetched_bytes
        else "holds these small files in the memory of every loader process, and is far too slow for larger ones"
    )
    return (
        f"Megatron reads S3 in blocks of 256 MiB and shuffles documents, so it {cost}. Bring the blend to a disk with "
        f"{_COPY}, and train on that."
    )


def has_validation(sources: Sequence[SourceRecord]) -> bool:
    return any(source.valid for source in sources)


def has_spaces(manifest: Manifest) -> bool:
    """Tell whether the paths in data_blend.txt have spaces, on which Megatron splits that file."""
    return not manifest.is_copy and len(manifest.store.split()) > 1


def advised_split(sources: Sequence[SourceRecord], trainer: Trainer) -> str | None:
    """Give Megatron's --split, or None if training and validation have prefixes of their own."""
    if has_validation(sources):
        return None
    return trainer.split or _ALL_FOR_TRAINING


def holds_out(split: str | None) -> bool:
    """Tell whether a --split keeps any documents from training."""
    return any(float(share) for share in (split or _ALL_FOR_TRAINING).split(",")[1:])


def advised_surplus(sources: Sequence[SourceRecord], trainer: Trainer) -> float:
    """Give a --mid-level-dataset-surplus at which no prefix is overdrawn. Each may add a sample to the blend."""
    prefixes, batch = sum(len(source.train) for source in sources), trainer.global_batch_size or 1
    samples = sum(source.drawn_tokens for source in sources) // trainer.seq_length if trainer.seq_length else 0
    samples = samples // batch * batch or samples  # a run has whole steps
    if samples and prefixes > 1 and prefixes / samples > DEFAULT_SURPLUS:
        return float(f"{2 * prefixes / samples:.2g}")
    return DEFAULT_SURPLUS


def seed_of(trainer: Trainer) -> int:
    return trainer.seed or DEFAULT_SEED


def advised_run(sources: Sequence[SourceRecord], trainer: Trainer, samples: int) -> MegatronRun:
    """Give the run that the printed arguments make. `trainer` has a `seq_length`."""
    split, surplus = advised_split(sources, trainer), advised_surplus(sources, trainer)
    return MegatronRun(trainer.seq_length or 1, samples, seed_of(trainer), split, surplus)


def as_printed(weight: float) -> float:
    """Give a weight as the trainer reads it from data_blend.txt, per_split.json or the arguments."""
    return float(f"{weight:.12g}")


def megatron_arguments(manifest: Manifest, version: str, trainer: Trainer) -> dict[str, str]:
    split, surplus = advised_split(manifest.sources, trainer), advised_surplus(manifest.sources, trainer)
    common = [] if surplus == DEFAULT_SURPLUS else ["--mid-level-dataset-surplus", f"{surplus:g}"]
    if protocol_of(manifest.store) == "s3":
        common += _S3_FLAGS
    if trainer.seed:
        common += ["--seed", str(trainer.seed)]
    # Megatron evaluates by default, and crashes if there is nothing to evaluate on.
    evaluation = ["--eval-iters", "0"] if split and not holds_out(split) else []
    arguments = {"megatron": shlex.join(_data_flags(manifest, version, split) + evaluation + common)}
    if has_validation(manifest.sources):
        arguments[LOSS_PER_SOURCE] = shlex.join(_loss_per_source_flags(manifest) + common)
    arguments[BRIDGE] = _for_bridge(manifest, split, surplus, trainer.seed)
    return arguments | {MODELOPT: _for_modelopt(manifest, split, trainer), NEOX: _for_neox(manifest, trainer.seed)}


def _weighted_list(manifest: Manifest, split: str) -> list[str]:
    return [word for weight, prefix in manifest.weighted_prefixes(split) for word in (f"{weight:.12g}", prefix)]


def _data_flags(manifest: Manifest, version: str, split: str | None) -> list[str]:
    # A copy lacks the two files of lists, and Megatron opens them with the builtin `open`.
    has_lists = is_local(version) and not manifest.is_copy
    if split and has_lists and not has_spaces(manifest):
        return ["--data-args-path", f"{version}/data_blend.txt", "--split", split]
    if split:
        return ["--data-path", *_weighted_list(manifest, "train"), "--split", split]
    if has_lists:
        return ["--per-split-data-args-path", f"{version}/per_split.json"]
    train, valid = _weighted_list(manifest, "train"), _weighted_list(manifest, "valid")
    return ["--train-data-path", *train, "--valid-data-path", *valid]


def _loss_per_source_flags(manifest: Manifest) -> list[str]:
    """List each different validation prefix with a name. Megatron refuses weights here, and so per_split.json."""
    prefixes: dict[str, str] = {}
    source_names: dict[str, list[str]] = {}
    for _, source, part in manifest.weighted_parts("valid"):
        key = parts_key([part])
        prefixes.setdefault(key, manifest.prefix(source, part))
        source_names.setdefault(key, []).append(source.name)
    return [
        *("--train-data-path", *_weighted_list(manifest, "train")),
        *("--valid-data-path", *prefixes.values()),
        *("--multiple-validation-sets", "--full-validation"),
        *("--validation-set-names", *safe_names(["_and_".join(names) for names in source_names.values()])),
    ]


def _blend(manifest: Manifest, split: str) -> tuple[list[str], list[float]] | None:
    weighted = manifest.weighted_prefixes(split)
    prefixes, weights = [prefix for _, prefix in weighted], [as_printed(weight) for weight, _ in weighted]
    return (prefixes, weights) if weighted else None


def _for_bridge(manifest: Manifest, split: str | None, surplus: float, seed: int | None) -> str:
    """Give the arguments of Bridge's run_recipe.py. `--dataset` replaces the recipe's own data, which may be mock."""
    train, valid = _blend(manifest, "train"), _blend(manifest, "valid")
    overrides: dict[str, object] = {"blend": train} if split else {"blend_per_split": [train, valid, None]}
    overrides["split"] = split
    if seed:
        overrides["random_seed"] = seed
    if surplus != DEFAULT_SURPLUS:
        overrides["mid_level_dataset_surplus"] = surplus
    if protocol_of(manifest.store) == "s3":
        overrides |= {"mmap_bin_files": False, "object_storage_cache_path": "idx-cache", "path_to_cache": "data-cache"}
    words = [f"dataset.{key}={hydra_value(value)}" for key, value in overrides.items()]
    evaluation = bridge_evaluation(not split or holds_out(split), interval_steps=500)
    return shlex.join(["--dataset", "megatron-indexed", *words, *evaluation])


def bridge_evaluation(has_data: bool, interval_steps: int) -> list[str]:
    """Many of Bridge's recipes turn evaluation off, so state the values that it has by default."""
    if not has_data:
        return ["validation.eval_iters=0"]
    return ["validation.eval_iters=32", f"validation.eval_interval={interval_steps}"]


def _for_modelopt(manifest: Manifest, split: str | None, trainer: Trainer) -> str:
    """distill.py takes no validation set. It would evaluate on each source's last 1%, which does not stand for it."""
    words = ["--data_paths", *_weighted_list(manifest, "train")]
    if not holds_out(split):
        words += ["--eval_iters", "0"]
    if trainer.seq_length:
        words += ["--seq_length", str(trainer.seq_length)]
    if trainer.seed:
        words += ["--seed", str(trainer.seed)]
    return shlex.join(words)


def _for_neox(manifest: Manifest, seed: int | None) -> str:
    config: dict[str, object] = {"data_impl": "mmap"}
    for name, split in (("train", "train"), ("valid", "valid"), ("test", "valid")):
        prefixes, weights = _blend(manifest, split) or ([], [])
        config |= {f"{name}_data_paths": prefixes, f"{name}_data_weights": weights}
    if seed:
        config["seed"] = seed
    comments = [
        "# A config file of its own for GPT-NeoX. Remove `data_path` and the keys below from your other files.",
        "# It insists on three splits, so `test` repeats `valid`.",
    ]
    return "\n".join(comments + yaml_lines(config))


def _batch_size(trainer: Trainer) -> int | None:
    if not trainer.seq_length or not trainer.model_fields_set & {"global_batch_size", "world_size", "batch_size"}:
        return None
    return trainer.global_batch_size or trainer.world_size * trainer.batch_size


def stage_steps(blend: Blend) -> dict[str, int]:
    """Count each stage's steps, rounded down so that none outruns its data. Empty unless `trainer` has the batch."""
    batch = _batch_size(blend.trainer)
    if not batch:
        return {}
    step_tokens = batch * (blend.trainer.seq_length or 1)
    return {
        stage.name: max(1, stage.target_tokens // step_tokens) for stage in blend.stages or [] if stage.target_tokens
    }


def phase_samples(blend: Blend, sources: Sequence[SourceRecord]) -> dict[str, range]:
    """Give the samples of each stage, or under "" those of a blend without stages. `trainer` has the batch."""
    batch = _batch_size(blend.trainer) or 1
    tokens = blend.target_tokens or sum(source.drawn_tokens for source in sources)
    steps = stage_steps(blend) or {"": max(1, tokens // (batch * (blend.trainer.seq_length or 1)))}
    bounds = itertools.accumulate((count * batch for count in steps.values()), initial=0)
    return dict(zip(steps, itertools.starmap(range, itertools.pairwise(bounds)), strict=True))


def run_flags(blend: Blend, sources: Sequence[SourceRecord]) -> str:
    """Give the flags for the size of the run. They are the same in every stage."""
    batch = _batch_size(blend.trainer) or 1
    *transitions, end = (samples.stop for samples in phase_samples(blend, sources).values())
    flags = [f"--seq-length {blend.trainer.seq_length} --global-batch-size {batch} --train-samples {end}"]
    if transitions:
        flags.append(f"--phase-transition-iterations {','.join(str(sample // batch) for sample in transitions)}")
    return " ".join(flags)


def with_phases(arguments: dict[str, str], blend: Blend) -> dict[str, str]:
    """Add the phase flags to one stage's arguments."""
    if not stage_steps(blend):
        return arguments
    flags = run_flags(blend, [])
    phased = [name for name in ("megatron", LOSS_PER_SOURCE) if name in arguments and not is_withheld(arguments[name])]
    return arguments | {name: f"{arguments[name]} {flags}" for name in phased}


def phase_problems(spec: Spec) -> Iterator[str]:
    blend = spec.blend
    is_validated = any(source.entry.validation for source in spec.sources.values())
    if blend.outputs.megatron and holds_out(blend.trainer.split) and not is_validated:
        yield "Megatron's --split validates each stage on other text. Add `validation` to compare losses across stages."
    step_tokens = (_batch_size(blend.trainer) or 0) * (blend.trainer.seq_length or 0)
    for stage in blend.stages or []:
        if stage.target_tokens and stage.target_tokens < step_tokens:
            yield (
                f"Stage {stage.name} has {stage.target_tokens:,} tokens and one step takes {step_tokens:,}, so that "
                "step repeats them. Raise its `target_tokens`."
            )

"""Words the arguments of the trainers that read Megatron's pairs: Megatron-LM, Megatron-Bridge and GPT-NeoX."""

import shlex

from tokenblend.formats.megatron_order import DEFAULT_SURPLUS
from tokenblend.formats.quoting import hydra_value, safe_names, yaml_lines
from tokenblend.fs.filesystems import is_local, protocol_of
from tokenblend.spec.outputs import Trainer
from tokenblend.store.keys import parts_key
from tokenblend.store.manifest import Manifest

LOSS_PER_SOURCE, BRIDGE, NEOX = "megatron_loss_per_source", "megatron_bridge", "gpt_neox"
_ALL_FOR_TRAINING = "100,0,0"
_S3_FLAGS = ["--no-mmap-bin-files", "--object-storage-cache-path", "idx-cache", "--data-cache-path", "data-cache"]


def has_validation(manifest: Manifest) -> bool:
    return any(source.valid for source in manifest.sources)


def has_spaces(manifest: Manifest) -> bool:
    """Tell whether the paths in data_blend.txt have spaces, on which Megatron splits that file."""
    return not manifest.is_copy and len(manifest.store.split()) > 1


def advised_split(manifest: Manifest, trainer: Trainer) -> str | None:
    """Give Megatron's --split, or None if training and validation have prefixes of their own."""
    return None if has_validation(manifest) else trainer.split or _ALL_FOR_TRAINING


def holds_out(split: str | None) -> bool:
    """Tell whether a --split keeps any documents from training."""
    return any(float(share) for share in (split or _ALL_FOR_TRAINING).split(",")[1:])


def advised_surplus(manifest: Manifest, trainer: Trainer) -> float:
    """Give a --mid-level-dataset-surplus at which no prefix is overdrawn. Each may add a sample to the blend."""
    prefixes = len(manifest.weighted_prefixes("train"))
    samples = sum(source.drawn_tokens for source in manifest.sources) // trainer.seq_length if trainer.seq_length else 0
    if samples and prefixes > 1 and prefixes / samples > DEFAULT_SURPLUS:
        return float(f"{2 * prefixes / samples:.2g}")
    return DEFAULT_SURPLUS


def megatron_arguments(manifest: Manifest, version: str, trainer: Trainer) -> dict[str, str]:
    split, surplus = advised_split(manifest, trainer), advised_surplus(manifest, trainer)
    common = [] if surplus == DEFAULT_SURPLUS else ["--mid-level-dataset-surplus", f"{surplus:g}"]
    common += _S3_FLAGS if protocol_of(manifest.store) == "s3" else []
    # Megatron evaluates by default, and crashes if there is nothing to evaluate on.
    evaluation = ["--eval-iters", "0"] if split and not holds_out(split) else []
    arguments = {"megatron": shlex.join(_data_flags(manifest, version, split) + evaluation + common)}
    if has_validation(manifest):
        arguments[LOSS_PER_SOURCE] = shlex.join(_loss_per_source_flags(manifest) + common)
    return arguments | {BRIDGE: _for_bridge(manifest, split, surplus), NEOX: _for_neox(manifest)}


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
    sets: dict[str, tuple[str, list[str]]] = {}
    for _, source, part in manifest.weighted_parts("valid"):
        sets.setdefault(parts_key([part]), (manifest.prefix(source, part), []))[1].append(source.name)
    return [
        *("--train-data-path", *_weighted_list(manifest, "train")),
        *("--valid-data-path", *(prefix for prefix, _ in sets.values())),
        *("--multiple-validation-sets", "--full-validation"),
        *("--validation-set-names", *safe_names(["_and_".join(names) for _, names in sets.values()])),
    ]


def _blend(manifest: Manifest, split: str) -> tuple[list[str], list[float]] | None:
    weighted = manifest.weighted_prefixes(split)
    prefixes, weights = [prefix for _, prefix in weighted], [float(f"{weight:.12g}") for weight, _ in weighted]
    return (prefixes, weights) if weighted else None


def _for_bridge(manifest: Manifest, split: str | None, surplus: float) -> str:
    """Give the arguments of Bridge's run_recipe.py. `--dataset` replaces the recipe's own data, which may be mock."""
    train, valid = _blend(manifest, "train"), _blend(manifest, "valid")
    overrides: dict[str, object] = {"blend": train} if split else {"blend_per_split": [train, valid, None]}
    overrides["split"] = split
    if surplus != DEFAULT_SURPLUS:
        overrides["mid_level_dataset_surplus"] = surplus
    if protocol_of(manifest.store) == "s3":
        overrides |= {"mmap_bin_files": False, "object_storage_cache_path": "idx-cache", "path_to_cache": "data-cache"}
    words = [f"dataset.{key}={hydra_value(value)}" for key, value in overrides.items()]
    if split and not holds_out(split):
        words.append("validation.eval_iters=0")
    return shlex.join(["--dataset", "megatron-indexed", *words])


def _for_neox(manifest: Manifest) -> str:
    config: dict[str, object] = {"data_impl": "mmap"}
    for name, split in (("train", "train"), ("valid", "valid"), ("test", "valid")):
        prefixes, weights = _blend(manifest, split) or ([], [])
        config |= {f"{name}_data_paths": prefixes, f"{name}_data_weights": weights}
    comments = [
        "# A config file of its own for GPT-NeoX. Remove `data_path` and the keys below from your other files.",
        "# It insists on three splits, so `test` repeats `valid`.",
    ]
    return "\n".join(comments + yaml_lines(config))

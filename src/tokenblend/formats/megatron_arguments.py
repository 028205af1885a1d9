"""Words the arguments of the trainers that read Megatron's pairs: Megatron-LM, Megatron-Bridge and GPT-NeoX."""

import shlex

from tokenblend.formats.quoting import hydra_value, safe_names, yaml_lines
from tokenblend.fs.filesystems import is_local, protocol_of
from tokenblend.store.keys import parts_key
from tokenblend.store.manifest import Manifest

LOSS_PER_SOURCE = "megatron_loss_per_source"
_S3_FLAGS = ["--no-mmap-bin-files", "--object-storage-cache-path", "idx-cache", "--data-cache-path", "data-cache"]


def megatron_arguments(manifest: Manifest, version: str, split: str | None) -> dict[str, str]:
    """Give each trainer's arguments. Without a `split`, training and validation have prefixes of their own."""
    remote = _S3_FLAGS if protocol_of(manifest.store) == "s3" else []
    arguments = {"megatron": shlex.join(_data_flags(manifest, version, split) + remote)}
    if manifest.weighted_prefixes("valid"):
        arguments[LOSS_PER_SOURCE] = shlex.join(_loss_per_source_flags(manifest) + remote)
    return arguments | {"megatron_bridge": _for_bridge(manifest, split), "gpt_neox": _for_neox(manifest)}


def _weighted_list(manifest: Manifest, split: str) -> list[str]:
    return [word for weight, prefix in manifest.weighted_prefixes(split) for word in (f"{weight:.12g}", prefix)]


def _data_flags(manifest: Manifest, version: str, split: str | None) -> list[str]:
    if is_local(version) and not manifest.is_copy:
        if split:
            return ["--data-args-path", f"{version}/data_blend.txt", "--split", split]
        return ["--per-split-data-args-path", f"{version}/per_split.json"]
    # A copy lacks those two files, and Megatron opens them with the builtin `open`. So the lists go inline.
    train, valid = _weighted_list(manifest, "train"), _weighted_list(manifest, "valid")
    if split:
        return ["--data-path", *train, "--split", split]
    return ["--train-data-path", *train, *(["--valid-data-path", *valid] if valid else [])]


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


def _for_bridge(manifest: Manifest, split: str | None) -> str:
    """Give the arguments of Bridge's run_recipe.py. `--dataset` replaces the recipe's own data, which may be mock."""
    train, valid = _blend(manifest, "train"), _blend(manifest, "valid")
    overrides: dict[str, object] = {"blend": train} if split else {"blend_per_split": [train, valid, None]}
    overrides["split"] = split
    if protocol_of(manifest.store) == "s3":
        overrides |= {"mmap_bin_files": False, "object_storage_cache_path": "idx-cache", "path_to_cache": "data-cache"}
    words = [f"dataset.{key}={hydra_value(value)}" for key, value in overrides.items()]
    return shlex.join(["--dataset", "megatron-indexed", *words])


def _for_neox(manifest: Manifest) -> str:
    if not is_local(manifest.store):
        return "# GPT-NeoX reads local files only. `tokenblend copy DIR DEST` brings the blend to a disk."
    config: dict[str, object] = {"data_impl": "mmap"}
    held_out = "valid" if _blend(manifest, "valid") else "train"
    for name, split in (("train", "train"), ("valid", held_out), ("test", held_out)):
        prefixes, weights = _blend(manifest, split) or ([], [])
        config |= {f"{name}_data_paths": prefixes, f"{name}_data_weights": weights}
    comments = [
        "# A config file of its own for GPT-NeoX. Remove `data_path` and the keys below from your other files.",
        "# It insists on three splits, so `test` repeats `valid`."
        if held_out == "valid"
        else "# It insists on three splits, so it validates on TRAINING data until the blend has `validation`.",
    ]
    return "\n".join(comments + yaml_lines(config))

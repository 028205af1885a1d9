"""The lines that give a `records` export to the trainers that read its kind."""

import glob
import shlex
from collections.abc import Iterable, Iterator, Mapping

from tokenblend.export.formats.format import PublishedExport
from tokenblend.export.record_columns import BESIDE_MESSAGES, PAIR
from tokenblend.export.record_types import python_feature
from tokenblend.store.gathered import Shape


def modelopt_lines(export: PublishedExport, shape: Shape) -> str:
    folder = f"{export.version}/records"
    if shape.parts == ("text",):
        samples = sum(counts.documents for counts in export.record.sources["train"].values())
        dataset = shlex.quote(f"{folder}/training.jsonl")
        return (
            f"# ModelOpt's calibration, as in quantize.py\n--calib_dataset_name {dataset} --calib_num_samples {samples}"
        )
    without_validation = "" if export.shards("valid") else " --eval_iters 0"
    length = f" --seq_length {export.trainer.seq_length}" if export.trainer.seq_length else ""
    return f"# ModelOpt's distill.py\n--sft --sft_dataset_root {shlex.quote(folder)}{length}{without_validation}"


def trl_lines(export: PublishedExport, shape: Shape, types: Mapping[str, str], loaded: Mapping[str, str]) -> str:
    """Give the lines of each trainer, with an empty line between them. `loaded` has each split's glob."""
    loading = [
        f"data = datasets.load_dataset({_dataset_arguments(export.version + '/records', types, loaded)})",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({export.version + '/tokenizer'!r})",
        "tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token",
    ]
    given = 'processing_class=tokenizer, train_dataset=data["train"]'
    if export.shards("valid"):
        given += ', eval_dataset=data["validation"]'
    longest = 2 ** max(len(part.length_histogram) for source in export.sources for part in source.train + source.valid)
    unread = [f"`{name}`" for name in BESIDE_MESSAGES if name in types]
    caution = [f"# It does not read a row's {' or '.join(unread)}."] if unread else []

    def blocks() -> Iterator[list[str]]:
        if shape.parts == ("prompt",):
            yield ["# TRL's on-policy distillation", *caution, *block("Distillation", "model, teacher")]
            yield [
                "# TRL's GRPO. The reward function gets the other columns by name.",
                *caution,
                *block("GRPO", "model, reward"),
            ]
        elif "chosen" in shape.parts:
            yield ["# TRL's DPO", *block("DPO", "model", max_length)]
        elif "label" in shape.parts:
            yield ["# TRL's KTO", *block("KTO", "model", max_length)]
        elif shape.parts != ("messages",):
            yield ["# TRL's SFT", *block("SFT", "model", max_length)]
        if shape in (Shape(("messages",), True), Shape(PAIR, True)):
            yield [
                "# TRL's GKD, which learns from the last turn. For SFT on every answer, use the `hf` output.",
                *gkd(),
            ]

    def block(
        name: str, models: str, options: str = "", module: str = "trl", prepared: Iterable[str] = ()
    ) -> list[str]:
        return [
            f"import datasets, transformers, {module}",
            *loading,
            *prepared,
            f'args = {module}.{name}Config("checkpoints"{options})',
            f"trainer = {module}.{name}Trainer({models}, args=args, {given})",
        ]

    def gkd() -> list[str]:
        joining = 'data = data.map(lambda row: {"messages": row["prompt"] + row["completion"]})'
        prepared = [*([joining] if shape.parts == PAIR else []), 'data = data.select_columns("messages")']
        options = f", max_length={export.trainer.seq_length or longest}"  # it takes None for 1,024
        return [*caution, *block("GKD", "model, teacher", options, "trl.experimental.gkd", prepared)]

    max_length = f", max_length={export.trainer.seq_length}"  # the default cuts at 1,024 tokens
    return "\n\n".join(map("\n".join, blocks()))


def _dataset_arguments(folder: str, types: Mapping[str, str], loaded: Mapping[str, str]) -> str:
    """`load_dataset` takes a folder's path for a glob. If that matters, say what the folder's card would."""
    if glob.escape(folder) == folder:
        return repr(folder)
    files = {split: f"{glob.escape(folder)}/{pattern}" for split, pattern in loaded.items()}
    if files["train"].endswith(".parquet"):
        return f'"parquet", data_files={files!r}'
    features = ", ".join(f"{name!r}: {python_feature(type)}" for name, type in types.items())
    return f'"json", data_files={files!r}, features=datasets.Features({{{features}}})'

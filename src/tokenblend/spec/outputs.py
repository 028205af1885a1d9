"""The keys under `outputs` and `trainer`. The field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenblend.spec.values import Count, MegatronSplit, Section


class MegatronOutput(Section):
    pass


class LlmcOutput(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "blend"
    """The files are NAME_val_000000.bin, NAME_train_000001.bin and so on."""
    header: Literal["gpt2", "llama3"] | None = None
    """16-bit or 32-bit tokens; by default the smaller that holds the vocabulary."""
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**8
    """Tokens in a shard."""


class LlmqOutput(Section):
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**8
    """Tokens in a shard."""
    pad_to: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """Give each document a row of this many tokens; the trainer's sequence length must equal it."""


class PackedParquetOutput(Section):
    seq_length: Annotated[Count, Field(le=2**24)] | None = None
    """The size of a pack; by default `trainer.seq_length`."""


def outputs_as_mapping(value: Any) -> Any:
    """Accept `llmq`, `[megatron, {llmq: {...}}]`, `[{format: llmq, ...}]` and `{llmq: {...}}`."""
    outputs: dict[str, Any] = {}
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            item = {item: {}}
        if not isinstance(item, dict):
            return value
        if isinstance(item.get("format"), str):
            item = {item["format"]: {key: option for key, option in item.items() if key != "format"}}
        if twice := outputs.keys() & item.keys():
            raise ValueError(f"`{min(twice)}` is listed twice; keep one")
        outputs |= {name: {} if options is None else options for name, options in item.items()}
    if not outputs:
        raise ValueError("name at least one format, such as [megatron]")
    return outputs


class Outputs(Section):
    megatron: MegatronOutput | None = None
    llmc: LlmcOutput | None = None
    llmq: LlmqOutput | None = None
    packed_parquet: PackedParquetOutput | None = None

    @property
    def exports(self) -> list[str]:
        return self.given("llmc", "llmq", "packed_parquet")


class Trainer(Section):
    seq_length: Count | None = None
    """Tokens in a training sample."""
    world_size: Count = 1
    """Data-parallel processes."""
    batch_size: Count = 1
    """Samples in one process's micro batch."""
    split: MegatronSplit | None = None
    """Megatron's --split, for blends without `validation`."""

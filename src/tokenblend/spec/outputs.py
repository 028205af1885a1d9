"""Defines the keys under `outputs` and `trainer`. The field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from tokenblend.spec.values import Count, MegatronSplit, Section, Text, text_as_list

DEFAULT_FOR_MASKS = "hf"
"""The export that a blend without `outputs` gets if all its sources have loss masks."""


class MegatronOutput(Section):
    pass


class ExportOptions(Section):
    def for_trainer(self, trainer: "Trainer") -> Self:
        """Fill in the defaults that come from `trainer`: a format's `seq_length`, if it has that option."""
        if "seq_length" in type(self).model_fields and not self.given("seq_length"):
            return self.model_copy(update={"seq_length": trainer.seq_length})
        return self

    def check_with(self, trainer: "Trainer") -> None:
        """Raise ValueError if an option is missing that `trainer` does not give either."""


class LlmcOutput(ExportOptions):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "blend"
    """The files are NAME_val_000000.bin, NAME_train_000001.bin and so on."""
    header: Literal["gpt2", "llama3"] | None = None
    """16-bit or 32-bit tokens; by default the smaller that holds the vocabulary."""
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**8
    """Tokens in a shard."""


class LlmqOutput(ExportOptions):
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**8
    """Tokens in a shard."""
    pad_to: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """Give each document a row of this many tokens; the trainer's sequence length must equal it."""


class PackedParquetOutput(ExportOptions):
    seq_length: Annotated[Count, Field(le=2**24)] | None = None
    """The size of a pack; by default `trainer.seq_length`."""
    pad_seq_to_mult: Annotated[Count, Field(le=2**24)] = 1
    """Pad each example to a multiple of this many positions. Context parallelism needs twice its size."""

    def check_with(self, trainer: "Trainer") -> None:
        if not (self.seq_length or trainer.seq_length):
            raise ValueError("`packed_parquet` needs a pack size: add `trainer: {seq_length: 4096}`")


class HfOutput(ExportOptions):
    seq_length: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """The most tokens in a row; by default `trainer.seq_length`. With neither, no document is cut."""
    pack: bool = False
    """Fill each row with several documents, and add the column `seq_lengths`."""

    @model_validator(mode="after")
    def _packs_have_a_size(self) -> Self:
        if self.pack and not self.seq_length:
            raise ValueError("`pack` needs the size of a pack beside it, as in `hf: {pack: true, seq_length: 4096}`")
        return self


class NanotronOutput(ExportOptions):
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**9
    """A file ends with the document that brings it to this many tokens."""


class OlmoCoreOutput(ExportOptions):
    shard_tokens: Annotated[Count, Field(le=10**9)] = 10**9
    """A file ends with the document that brings it to this many tokens."""


class MegatronLogitsOutput(ExportOptions):
    def check_with(self, trainer: "Trainer") -> None:
        if not trainer.global_batch_size:
            raise ValueError("`megatron_logits` holds whole steps: add their samples, as `trainer.global_batch_size`")
        if trainer.global_batch_size % trainer.world_size:
            raise ValueError("Megatron needs a `trainer.global_batch_size` that is a multiple of `trainer.world_size`")


class RecordsOutput(ExportOptions):
    fields: Annotated[list[Text], BeforeValidator(text_as_list, json_schema_input_type=str | list[str])] = Field(
        default_factory=list
    )
    """Fields of the input to keep beside the standard columns; `a.b` reaches into an object."""
    format: Literal["jsonl", "parquet"] = "jsonl"
    """The type of the files."""
    layout: Literal["trl", "modelopt"] = "trl"
    """Whose columns and file names they have."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layout == "modelopt" and self.format != "jsonl":
            raise ValueError("ModelOpt reads only JSON Lines; remove `format`")
        if twice := [field for field in self.fields if self.fields.count(field) > 1]:
            raise ValueError(f"`fields` has `{twice[0]}` twice; keep one")
        return self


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
        twice = outputs.keys() & item.keys()
        if twice:
            raise ValueError(f"`{min(twice)}` is listed twice; keep one")
        outputs |= {name: {} if options is None else options for name, options in item.items()}
    if not outputs:
        raise ValueError("name at least one format, such as [megatron]")
    return {"megatron": {}} | outputs if "megatron_logits" in outputs else outputs  # the logits go with its tokens


class Outputs(Section):
    # The table of formats. Each field after `megatron` is an export, written by `export/formats/NAME.py`.
    # One that has no options takes `ExportOptions` itself.
    megatron: MegatronOutput | None = None
    llmc: LlmcOutput | None = None
    llmq: LlmqOutput | None = None
    packed_parquet: PackedParquetOutput | None = None
    hf: HfOutput | None = None
    nanotron: NanotronOutput | None = None
    olmo_core: OlmoCoreOutput | None = None
    megatron_logits: MegatronLogitsOutput | None = None
    records: RecordsOutput | None = None

    @classmethod
    def export_names(cls) -> list[str]:
        return [name for name in cls.model_fields if name != "megatron"]

    @classmethod
    def options_class(cls, name: str) -> Any:
        return get_args(cls.model_fields[name].annotation)[0]

    @property
    def exports(self) -> list[str]:
        return self.given(*self.export_names())


class Trainer(Section):
    seq_length: Count | None = None
    """Tokens in a training sample."""
    world_size: Count = 1
    """Data-parallel processes."""
    batch_size: Count = 1
    """Samples in one process's micro batch."""
    global_batch_size: Count | None = None
    """Samples in a step, for `megatron_logits` and the ends of stages; by default `world_size` times `batch_size`."""
    seed: Annotated[Count, Field(lt=2**32)] | None = None
    """Decides the order of training in every output, and is Megatron's --seed. It moves no selection."""
    split: MegatronSplit | None = None
    """Megatron's --split, for blends without `validation`."""

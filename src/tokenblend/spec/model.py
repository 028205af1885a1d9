"""Every key of the blend file. The field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from tokenblend.spec.outputs import MegatronOutput, Outputs, Trainer, outputs_as_mapping
from tokenblend.spec.values import (
    Count,
    Cron,
    Encoding,
    LibraryOptions,
    Positive,
    Section,
    Text,
    Texts,
    Weight,
)


class Validation(Section):
    tokens: Count | None = None
    """Hold out this many tokens."""
    documents: Count | None = None
    """Hold out this many documents."""
    fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Hold out this share of the documents, chosen by content. Reads the whole source."""
    split: Text | None = None
    """Use this split of the source's `hf_dataset`."""
    path: Texts | None = None
    """Use these files."""
    files: Texts | None = None
    """Use these files of the source's `hf_dataset`."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        sizes, places = self.given("tokens", "documents"), self.given("split", "path", "files", "fraction")
        if len(sizes) > 1 or len(places) > 1 or (sizes and self.fraction) or not sizes + places:
            raise ValueError(
                "give one of `tokens`, `documents`, `fraction`, `split`, `path` or `files` "
                "(`tokens` or `documents` may also limit one of the last three)"
            )
        return self


PAIR_KEYS = ("prompt_field", "prompt_template", "response_field", "response_template")
RIVAL_KEYS = {
    "content_field": ("content_template", *PAIR_KEYS),
    "content_template": ("content_field", *PAIR_KEYS),
    "prompt_field": ("prompt_template", "content_field", "content_template"),
    "prompt_template": ("prompt_field", "content_field", "content_template"),
    "response_field": ("response_template",),
    "response_template": ("response_field",),
}
"""Keys that say the same thing in another way. Setting one puts aside those that are inherited."""


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class SourceOptions(Section):
    """Keys that a source takes from its group or from the top of the file, unless it sets them itself."""

    content_field: Text = "text"
    """The field that holds a text or a list of messages; `a.b` reaches into an object."""
    content_template: Text | None = None
    """Jinja that makes the text from a record's fields, in place of `content_field`."""
    content_type: Literal["auto", "text", "messages"] = "auto"
    """Whether the content is a text or a list of messages, which may be stored as JSON text."""
    records_field: Text | None = None
    """The key under which a JSON file keeps its list of records; `a.b` reaches into an object."""
    prompt_field: Text | None = None
    """The field that holds the prompt, for prompt and response records."""
    response_field: Text | None = None
    """The field that holds the response."""
    prompt_template: Text | None = None
    """Jinja that makes the prompt from a record's fields, in place of `prompt_field`."""
    response_template: Text | None = None
    """Jinja that makes the response from a record's fields, in place of `response_field`."""
    prompt_format: Literal["plain", "chat"] = "plain"
    """Join prompt and response with `separator`, or put them through the chat template."""
    separator: str = "\n"
    """The text between a plain prompt and its response."""
    tools_field: Text = "tools"
    """The field that holds a conversation's tool definitions."""
    chat_template: Text | None = None
    """A Jinja template, or the path of one, in place of the tokenizer's."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template. A record's own `chat_template_kwargs` override them."""
    system_field: Annotated[
        list[Text] | None, BeforeValidator(_as_list, json_schema_input_type=str | list[str] | None)
    ] = None
    """The fields that may hold a system prompt beside the turns; by default the usual names, and `[]` for none."""
    reasoning_content: Literal["auto", "inline", "strip", "native"] = "auto"
    """Put reasoning inline in <think> tags, strip it, or leave it to the template. `auto` prefers the last."""
    unrendered: Literal["drop", "keep"] = "drop"
    """What happens to a conversation when the chat template leaves out a text, a call or the last reasoning."""
    loss_mask: bool = True
    """Record which tokens of a conversation or a response are trained on."""
    add_bos: bool = True
    """Apply the tokenizer's own rule for the start of a text."""
    append_eod: bool = True
    """End each text document in one end-of-document token."""
    eod_token: Text | None = None
    """The end-of-document token, in place of the tokenizer's EOS."""
    parse_special_tokens: bool = False
    """Turn a special token that is spelled out inside a text into its id."""
    flatten_newlines: bool = False
    """Replace each newline of a text by a space."""
    keep_empty: bool = False
    """Keep empty texts as documents."""
    max_document_tokens: Annotated[Count, Field(ge=4)] | None = None
    """The longest document, special tokens included."""
    min_document_tokens: Count | None = None
    """Leave out documents with fewer tokens, special tokens included."""
    where: Text | None = None
    """A Jinja expression over a record's fields; only records that match are used."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What happens to a document past `max_document_tokens`."""
    compat: Literal["megatron", "modelopt"] | None = None
    """Preset the options so that the bytes equal that tool's."""
    max_bad_fraction: Annotated[float, Field(ge=0, le=1)] = 0.001
    """The share of consumed records that may be bad before the source fails."""
    max_samples: Count | None = None
    """Take at most this many documents."""
    max_epochs: Positive | None = None
    """How often the weights may repeat the source; see `over_max_epochs`."""
    validation: Validation | None = None
    """What to hold out of each source."""
    format: Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "text", "llmc", "megatron"] | None = None
    """The type of the files; found from their content when omitted, except for token shards."""
    encoding: Encoding | None = None
    """The character encoding of text files that are not UTF-8 and have no byte order mark."""
    quoted: bool = True
    """Whether quotes enclose cells in CSV and TSV, or are ordinary text."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file."""
    tokenized_with: Text | None = None
    """The tokenizer that made these token shards."""
    max_shards: Count | None = None
    """Read only the first so many token shards."""
    storage_options: LibraryOptions = Field(default_factory=dict)
    """Arguments for the fsspec file system of `path`."""

    @model_validator(mode="after")
    def _one_way_to_each_part(self) -> Self:
        for part in ("content", "prompt", "response"):
            if (
                getattr(self, f"{part}_template")
                and f"{part}_field" in self.model_fields_set
                and getattr(self, f"{part}_field")
            ):
                raise ValueError(f"give `{part}_field` or `{part}_template`, not both")
        if self.content_template and (stray := self.given(*PAIR_KEYS)):
            raise ValueError(f"give `content_template` or `{stray[0]}`, not both")
        if stray := sorted(self.chat_template_kwargs.keys() & {"messages", "tools", "add_generation_prompt"}):
            raise ValueError(f"`chat_template_kwargs` cannot set `{stray[0]}`; remove it")
        return self


def _each_as_mapping(value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        return dict.fromkeys(map(str, value))
    return {str(key): weight for key, weight in value.items()} if isinstance(value, dict) else value


class Entry(SourceOptions):
    """One item of `sources`: a source, a group of sources, or a pattern for several."""

    name: Text | None = None
    """Derived from the input when omitted."""
    weight: Weight | None = None
    """Relative to its siblings; 0 leaves it out. When no sibling has one, weights follow size."""
    path: Texts | None = None
    """A file, folder or glob on any fsspec storage, or a list of them."""
    hf_dataset: Text | None = None
    """A Hub dataset's id, or a local dataset folder."""
    config: Text | None = None
    """The dataset's configuration; all of them when omitted."""
    split: Text | None = None
    """The dataset's split; all of them when omitted."""
    revision: Text | None = None
    """A branch, tag or commit of the dataset."""
    files: Texts | None = None
    """Files or globs in the dataset's repository, in place of `config` and `split`."""
    each: Annotated[
        dict[str, Weight | None] | None,
        BeforeValidator(_each_as_mapping, json_schema_input_type=list[str | int] | dict[str, float]),
    ] = None
    """Make one source per value, replacing `{each}`. A mapping gives each its weight within the entry."""
    sources: Annotated[list["Entry"], Field(min_length=1)] | None = None
    """The members of a group, which share its weight."""
    temperature: Positive | None = None
    """For members weighted by size: a weight is tokens ** (1 / temperature)."""

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if len(self.given("path", "hf_dataset", "sources")) != 1:
            raise ValueError("give exactly one of `path`, `hf_dataset` or, for a group, `sources`")
        if not self.hf_dataset and (stray := self.given("config", "split", "revision", "files")):
            raise ValueError(f"`{stray[0]}` goes with `hf_dataset`; remove it, or name the dataset")
        if self.files and (stray := self.given("config", "split")):
            raise ValueError(f"give `files` or `{stray[0]}`, not both")
        if (self.prompt_field or self.prompt_template) and "content_field" in self.model_fields_set:
            raise ValueError("give `content_field`, or `prompt_field` and `response_field`, not both")
        if self.sources and self.each is not None:
            raise ValueError("`each` goes on a source, not on a group")
        if self.each == {}:
            raise ValueError("`each` needs at least one value")
        if self.temperature and not (self.sources or self.each):
            raise ValueError("`temperature` goes on a group, on an entry with `each`, or at the top of the file")
        return self


class Benchmark(Entry):
    """One item of `decontaminate`. It is read as a source is, and inherits no key."""

    ngram: Annotated[Count, Field(ge=3, le=100)] = 13
    """How many words in a row a document must share with an item."""
    action: Literal["drop", "report"] = "drop"
    """Whether a document that holds an item is left out, or only listed."""

    @model_validator(mode="after")
    def _is_read_whole(self) -> Self:
        keys = ("weight", "sources", "validation", "max_samples", "where", "min_document_tokens", "tokenized_with")
        if stray := self.given(*keys):
            raise ValueError(f"a benchmark is read whole, as text; remove `{stray[0]}`")
        return self


class Stage(Section):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,79}$")]
    """The stage is published as output_dir/stages/NAME."""
    target_tokens: Count
    """Its token budget."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for sources or groups in this stage, by name."""


class Cluster(Section):
    type: Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
    """A Dask cluster class, such as dask_jobqueue.SLURMCluster."""
    options: LibraryOptions = Field(default_factory=dict)
    """Its arguments."""
    scale: Count | None = None
    """How many workers to ask it for."""


class Blend(SourceOptions):
    """A tokenblend blend file."""

    tokenizer: Text
    """A Hub id (optionally id@revision), a folder or a tokenizer.json."""
    output_dir: Text
    """Where the blend is published. Relative paths start at this file."""
    sources: Annotated[list[Entry], Field(min_length=1)]
    """The sources and their weights."""
    target_tokens: Count | None = None
    """The token budget; omit it to take everything."""
    stages: Annotated[list[Stage], Field(min_length=1, max_length=100)] | None = None
    """In place of `target_tokens`: parts of one training run, each of which takes documents that none before it has."""
    after: Texts | None = None
    """Published blends. Nothing that they trained on or held out is trained on."""
    simulate_tokens: Count | None = None
    """Repeat each source as often as a run of this size would."""
    over_max_epochs: Literal["fail", "redistribute"] = "fail"
    """What happens when a weight would repeat a source more often than its `max_epochs`."""
    caps: dict[str, Count] = Field(default_factory=dict)
    """By source: how many tokens to prepare, whatever its weight. The variants of a sweep share their files so."""
    shared_validation: bool | None = None
    """Validate on every source, also at weight 0, weighted by its validation tokens. The default for stages."""
    seed: int = 42
    """Decides which documents a cap selects, and the order of the exports."""
    sampling: Literal["spread", "quick"] | None = None
    """The sample order. By default `spread`, unless the output folder was made with `quick`."""
    dedup: Literal["exact"] | None = None
    """Keep one document of each text, within and across sources."""
    decontaminate: list[Benchmark] = Field(default_factory=list)
    """Benchmarks whose items no document may hold."""
    exclude: Text | list[str] | None = None
    """The ids of documents to leave out: a list, or a file with one on each line."""
    temperature: Positive | None = None
    """For sources weighted by size: a weight is tokens ** (1 / temperature)."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for sources or groups, by name."""
    extends: Text | None = None
    """A blend file whose keys this one overrides."""
    outputs: Annotated[
        Outputs,
        BeforeValidator(outputs_as_mapping, json_schema_input_type=Outputs | list[str | Outputs]),
    ] = Field(default_factory=lambda: Outputs(megatron=MegatronOutput()))
    """The formats to write, each with its options."""
    trainer: Trainer = Field(default_factory=Trainer)
    """What the blend is checked against."""
    schedule: Cron | None = None
    """When `serve` and `deploy` prepare the blend again: a cron line, in UTC."""
    store: Text | None = None
    """Where tokens are cached: any fsspec URL."""
    engine: Literal["auto", "reference"] = "auto"
    """`reference` tokenizes with the `tokenizers` library only."""
    trust_remote_code: bool = False
    """Let the tokenizer's repository run its own code."""
    workers: Annotated[Count, Field(le=100_000)] | None = None
    """Worker processes; by default one per usable CPU."""
    scheduler: Text | None = None
    """The address of a Dask scheduler to work on."""
    cluster: Cluster | None = None
    """A Dask cluster to start for the run."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.scheduler and self.cluster:
            raise ValueError("give `scheduler` or `cluster`, not both")
        if (packed := self.outputs.packed_parquet) and not (packed.seq_length or self.trainer.seq_length):
            raise ValueError("`packed_parquet` needs a pack size: add `trainer: {seq_length: 4096}`")
        return self

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        names = [stage.name.casefold() for stage in self.stages or []]
        if names and (self.target_tokens or self.caps):
            key = "target_tokens" if self.target_tokens else "caps"
            raise ValueError(f"give `stages` or `{key}`, not both: each stage has its own `target_tokens`")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two `stages` are named `{twice[0]}`; rename one")
        budget = self.budget_tokens
        if not budget and (self.simulate_tokens or self.over_max_epochs == "redistribute"):
            key = "simulate_tokens" if self.simulate_tokens else "over_max_epochs: redistribute"
            raise ValueError(f"`{key}` needs a budget: add `target_tokens`")
        if budget and self.simulate_tokens and budget > self.simulate_tokens:
            raise ValueError(
                f"`simulate_tokens` is the size of the large run, and {self.simulate_tokens:,} is less than this "
                f"blend's {budget:,} tokens; raise it, or remove it"
            )
        return self

    @property
    def budget_tokens(self) -> int | None:
        """The budget of the whole run, over all its stages."""
        return sum(stage.target_tokens for stage in self.stages) if self.stages else self.target_tokens

    @property
    def shares_validation(self) -> bool:
        return bool(self.stages) if self.shared_validation is None else self.shared_validation

"""Defines the blend file and its entries. The field docstrings become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tokenblend.spec.models import Teacher
from tokenblend.spec.outputs import MegatronOutput, Outputs, Trainer, outputs_as_mapping
from tokenblend.spec.scores import Score, ScoreName
from tokenblend.spec.source_options import FilterOptions, SourceOptions, keys_of
from tokenblend.spec.values import Count, Cron, LibraryOptions, Positive, Section, Text, Texts, Unit, Weight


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
    """The dataset's split; when omitted, all but those for testing and validation."""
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
        if "content_field" in self.model_fields_set and (stray := self.given(*keys_of("prompt", "chosen"))):
            raise ValueError(f"give `content_field` or `{stray[0]}`, not both. The turns before an answer are a prompt")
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
        keys = ("weight", "sources", "validation", "max_samples", "tokenized_with", "keep_best")
        if stray := self.given(*keys, *FilterOptions.model_fields):
            raise ValueError(f"a benchmark is read whole, as text; remove `{stray[0]}`")
        return self


class Budgeted(Section):
    target_tokens: Count | None = None
    """The token budget; omit it to take everything."""
    target_documents: Count | None = None
    """In place of `target_tokens`: exactly so many documents. Weights are then shares of documents."""

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if self.target_tokens and self.target_documents:
            raise ValueError("give `target_tokens` or `target_documents`, not both")
        return self

    @property
    def target(self) -> int | None:
        return self.target_tokens or self.target_documents

    @property
    def unit(self) -> Unit:
        return Unit.DOCUMENTS if self.target_documents else Unit.TOKENS


class Stage(Budgeted):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,79}$")]
    """The stage is published as output_dir/stages/NAME."""
    weights: dict[str, Weight] = Field(default_factory=dict)
    """New weights for sources or groups in this stage, by name."""

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        if not self.target:
            raise ValueError(
                "`target_tokens` is missing. Add a line such as `target_tokens: 1B`, or `target_documents`"
            )
        return self


class Cluster(Section):
    type: Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
    """A Dask cluster class, such as dask_jobqueue.SLURMCluster."""
    options: LibraryOptions = Field(default_factory=dict)
    """Its arguments."""
    scale: Count | None = None
    """How many workers to ask it for."""


class Blend(Budgeted, SourceOptions):
    """A tokenblend blend file."""

    tokenizer: Text
    """A Hub id (optionally id@revision), a folder or a tokenizer.json."""
    output_dir: Text
    """Where the blend is published. Relative paths start at this file."""
    sources: Annotated[list[Entry], Field(min_length=1)]
    """The sources and their weights."""
    stages: Annotated[list[Stage], Field(min_length=1, max_length=100)] | None = None
    """In place of `target_tokens`: parts of one training run, each of which takes documents that none before it has."""
    after: Texts | None = None
    """Published blends. Nothing that they trained on or held out is trained on."""
    simulate_tokens: Count | None = None
    """Repeat each source as often as a run of this size would."""
    over_max_epochs: Literal["fail", "redistribute"] = "fail"
    """What happens when a weight would repeat a source more often than its `max_epochs`."""
    caps: dict[str, Count] = Field(default_factory=dict)
    """By source: how much to prepare, in the budget's unit, whatever its weight. Sweeps share their files so."""
    shared_validation: bool | None = None
    """Validate on every source, also at weight 0, weighted by its validation tokens. The default for stages."""
    seed: int = 42
    """Decides which documents a cap selects, and the order of the exports."""
    sampling: Literal["spread", "quick"] = "spread"
    """`quick` says that the rows in each file are shuffled, so that a sample reads only the files' heads."""
    dedup: Literal["exact", "near"] | None = None
    """Keep one document of each text, within and across sources. `near` also drops those that differ only a little."""
    scores: dict[ScoreName, Score] = Field(default_factory=dict)
    """By name: numbers that a model or a function gives each document. Expressions read them as scores.NAME."""
    decontaminate: list[Benchmark] = Field(default_factory=list)
    """Benchmarks whose items no document may hold."""
    exclude: Text | list[str] | None = None
    """The ids of documents to leave out, or files with one on each line."""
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
    """The formats to write, each with its options. By default `megatron`, and `hf` if all sources have loss masks."""
    trainer: Trainer = Field(default_factory=Trainer)
    """What the blend is checked against."""
    teacher: Teacher | None = None
    """A model whose predictions are stored for the selected documents, to distil from."""
    schedule: Cron | None = None
    """When `serve` and `deploy` prepare the blend again: a cron line, in UTC."""
    store: Text | None = None
    """Where tokens are cached: any fsspec URL."""
    engine: Literal["auto", "reference"] = "auto"
    """`reference` tokenizes with the `tokenizers` library only."""
    trust_remote_code: bool = False
    """Let a tokenizer's or a model's repository run its own code."""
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
        if self.teacher and not self.trainer.seq_length:
            raise ValueError(
                "`teacher` must see what the student will: add its row length, as `trainer: {seq_length: 1024}`"
            )
        if self.outputs.megatron_logits and not self.teacher:
            raise ValueError("`megatron_logits` holds a teacher's predictions: add `teacher: {model: NAME}`")
        if self.outputs.megatron_logits and not all(stage.target_tokens for stage in self.stages or []):
            raise ValueError("`megatron_logits` needs the steps of all stages beforehand: give each `target_tokens`")
        if self.teacher and self.outputs.hf and self.outputs.hf.seq_length not in (None, self.trainer.seq_length):
            raise ValueError(
                f"`teacher` reads rows of `trainer.seq_length`, {self.trainer.seq_length}, and its predictions hold "
                "for no others: give `hf` the same `seq_length`"
            )
        for name in self.outputs.exports:
            getattr(self.outputs, name).check_with(self.trainer)
        return self

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        names = [stage.name.casefold() for stage in self.stages or []]
        if names and (self.target or self.caps):
            key = self.unit.key if self.target else "caps"
            raise ValueError(f"give `stages` or `{key}`, not both: each stage has its own `{self.unit.key}`")
        units = {stage.unit for stage in self.stages} if self.stages else {self.unit}
        if len(units) > 1:
            raise ValueError("give all `stages` their `target_tokens`, or all their `target_documents`")
        if self.simulate_tokens and Unit.DOCUMENTS in units:
            raise ValueError("`simulate_tokens` needs a budget in tokens. Replace `target_documents`, or remove it")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two `stages` are named `{twice[0]}`; rename one")
        budget = self.whole_target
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
    def whole_target(self) -> int | None:
        """The budget of the whole run, over all its stages."""
        return sum(stage.target or 0 for stage in self.stages) if self.stages else self.target

    @property
    def shares_validation(self) -> bool:
        return bool(self.stages) if self.shared_validation is None else self.shared_validation

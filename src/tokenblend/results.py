"""Defines what `prepare`, `sweep`, `plan` and `fit` return, and what their commands print with `--json`."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class SourceResult:
    """Describes one source of a run. records = documents + held_out + not_sampled + sum(dropped.values())."""

    name: str
    status: Literal["complete", "cached", "failed"]
    weight: float | None = None
    """Its share of the blend; the shares sum to 1."""
    cap: int | None = None
    tokens: int = 0
    trainable_tokens: int = 0
    """Those of `tokens` that its loss mask trains on; all of them, if it has no mask."""
    documents: int = 0
    drawn_tokens: int = 0
    """What its weight draws from `tokens`, repeats included."""
    epochs: float | None = None
    valid_tokens: int = 0
    records: int = 0
    held_out: int = 0
    not_sampled: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    repaired: int = 0
    truncated: int = 0
    unread_bytes: int = 0
    chunks_tokenized: int = 0
    chunks_reused: int = 0
    documents_scored: int = 0
    """Those for which this run computed a score."""
    teacher_tokens_computed: int = 0
    teacher_tokens_reused: int = 0
    """These two are of training and validation. A context that is there twice is computed once, and reused once."""
    train: list[str] = field(default_factory=list)
    valid: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class ExportedSource:
    """Counts what an export holds of one source, and what it lost. Repeats count each time; padding does not."""

    name: str
    documents: int
    tokens: int
    trainable_tokens: int
    truncated: int
    """Documents that were cut to fit a row."""
    truncated_tokens: int
    """The tokens that were cut off them."""
    dropped: int
    """Documents that were left out, because they had nothing to train on within a row."""
    dropped_tokens: int


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """Describes one export. The totals are those of its training split."""

    tokens: int
    trainable_tokens: int
    truncated_tokens: int
    dropped_tokens: int
    sources: list[ExportedSource]
    valid_sources: list[ExportedSource]
    packing_efficiency: float | None
    """The share of the positions in its packs that documents fill. None if it has no packs."""
    note: str | None
    """A caution about the format's use."""


@dataclass(frozen=True, kw_only=True)
class StageResult:
    """Describes one stage of a run."""

    name: str
    tokens: int
    version: str | None
    trainer_arguments: dict[str, str]
    sources: list[SourceResult]
    """Their `epochs` are over this stage and those before it."""
    exports: dict[str, ExportResult]
    content_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class VariantResult:
    """Describes one variant of a sweep."""

    name: str
    output_dir: str
    version: str
    changed: bool
    weights: dict[str, float]
    trainer_arguments: dict[str, str]
    content_id: str | None = None
    changes: list[str] = field(default_factory=list)
    seed: int | None = None
    """For the model. Only variants that repeat another's weights have one of their own."""
    is_baseline: bool = False
    """Whether it has the blend's own weights."""


@dataclass(frozen=True, kw_only=True)
class BlendResult:
    """Describes a run or a sweep."""

    status: Literal["complete", "failed"]
    tokens: int
    output_dir: str
    sources: list[SourceResult]
    warnings: list[str] = field(default_factory=list)
    """The worst first."""
    version: str | None = None
    """None when nothing was published. A run that failed has one only if a write failed after the switch to it."""
    changed: bool = False
    """Whether this run switched `output_dir` to another version, or finished a switch that was interrupted."""
    trainer_arguments: dict[str, str] = field(default_factory=dict)
    """For each output format, what to pass to its trainer."""
    error: str | None = None
    """A failure that belongs to no single source."""
    engine: str | None = None
    """The library that tokenizes."""
    exports: dict[str, ExportResult] = field(default_factory=dict)
    """By format. An export repeats and cuts documents, so its tokens differ from `tokens`."""
    store: str | None = None
    stages: list[StageResult] = field(default_factory=list)
    """With stages, `sources` holds their totals, and each stage has its own `trainer_arguments` and `exports`.

    A document of several stages counts once. If it has a mask, the total of `trainable_tokens` is an estimate.
    """
    variants: list[VariantResult] = field(default_factory=list)
    """For a sweep. `sources` then holds the most that they have of each source, and `version` is None."""
    content_id: str | None = None
    """Equal wherever the same tokens were made at the same weights."""
    changes: list[str] = field(default_factory=list)
    """What differs from the version that this run replaced."""
    unit: str = "tokens"
    """What weights, caps and epochs are about: `tokens`, or `documents` under `target_documents`."""


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    """Foresees what a run would do with one source."""

    name: str
    weight: float | None = None
    cap: int | None = None
    available_tokens: int = 0
    available_documents: int = 0
    """Estimates, unless the whole source has been tokenized or is small."""
    epochs: float | None = None
    """Drawn over available tokens. Below 1, it is the share of the source that is used, and a run has one epoch."""
    files: int = 0
    input_bytes: int = 0
    bytes_to_read: int = 0
    cached: bool = False
    reason: str | None = None
    """Why it is not cached."""
    error: str | None = None
    teacher_tokens_to_compute: int = 0
    """Counted if the source is merged. Otherwise an estimate, less what the current version has of the same sample."""


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    """Foresees one stage of a run."""

    name: str
    tokens: int
    sources: list[SourcePlan]
    """With the stage's `weight` and `cap`, and the `epochs` up to its end. The rest is of the whole run."""


@dataclass(frozen=True, kw_only=True)
class BlendPlan:
    """Foresees what a run would read and write."""

    tokens: int
    """About how many tokens the sources will hold, each counted once."""
    bytes_to_read: int
    output_dir: str
    sources: list[SourcePlan]
    warnings: list[str] = field(default_factory=list)
    engine: str | None = None
    error: str | None = None
    """Why a run would fail, if that belongs to no single source."""
    store: str | None = None
    stages: list[StagePlan] = field(default_factory=list)
    unit: str = "tokens"
    """As in `BlendResult`."""
    teacher_tokens_to_compute: int = 0
    teacher_bytes: int = 0
    """About what those add to the store."""


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """Compares each run's real loss with the prediction of a fit that did not see it."""

    spearman: float
    mean_error: float


@dataclass(frozen=True, kw_only=True)
class Gain:
    """How far the candidate's loss lies below the baseline's, with a 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class MetricFit:
    """Describes the law that was fitted to one metric."""

    name: str
    law: Literal["no effect", "exponential", "diminishing returns"]
    """The one that counts most."""
    cross_validation: CrossValidation
    baseline_loss: float
    gain: Gain
    predicted_loss: float
    predictions: list[float]


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What a proposal has to beat: the blend's own weights, or without a blend the mean of the runs."""

    weights: dict[str, float]
    predicted_loss: float
    runs: int
    """How many runs had these weights."""
    measured_loss: float | None
    """Their mean."""


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """Describes a proposal. A loss here is the mean of the metrics; `metrics` has the same figures for each."""

    verdict: Literal["change", "keep"]
    advice: str
    """What to do next."""
    baseline: Baseline
    candidate: dict[str, float]
    """The best shares that were found."""
    gain: Gain
    noise: float | None
    """The standard deviation of the loss between runs that have the same weights, if any do."""
    weights: dict[str, float]
    """The shares to train on, which sum to 1: the candidate if its gain is clear, and else the baseline."""
    predicted_loss: float
    """At those shares, for a run of the size that was fitted."""
    cross_validation: CrossValidation
    metrics: list[MetricFit]
    runs: int
    best_run: str
    best_run_loss: float
    predictions: list[float]
    """A loss for each row of `predict`, whose names are `predicted_runs`."""
    predicted_runs: list[str]
    blend: str | None
    budget_tokens: int | None
    budget_documents: int | None = None
    limits: dict[str, float]
    """The largest share of each source that `max_epochs` bounds."""
    epochs: dict[str, float]
    output: str | None
    page: str | None
    warnings: list[str]

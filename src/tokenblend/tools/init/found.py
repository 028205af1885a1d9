"""What `init` has found."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokenblend.errors import redact
from tokenblend.report.decoding import Decoded

Kind = Literal["text", "chat", "alpaca", "pairs", "tokens", "prompts", "preference", "kto"]
RECORD_KINDS = ("prompts", "preference", "kto")
"""Their one output is `records`, which holds one of them."""
Layout = Literal["messages", "texts", "running text"]
"""How prompts and answers are written. Those of a running text go on where the prompt ends."""
PLAIN_TEMPLATE = "plain_template"
"""Among a source's keys until the tokenizer is known: the prompt's template for one without a chat template."""


@dataclass
class FoundSource:
    name: str
    kind: Kind
    keys: dict[str, Any]
    """Its entry of the blend file, without the name."""
    other_fields: list[str] = field(default_factory=list)
    """The records' fields that it does not read."""
    notes: list[str] = field(default_factory=list)
    """What `init` had to assume."""
    files: int = 0
    input_bytes: int = 0
    tokens: int = 0
    """An estimate, unless the source is small."""
    sample: Decoded | None = None
    reference_fields: list[str] = field(default_factory=list)
    """Those that a prompt's record keeps, for a reward function."""
    layout: Layout = "messages"
    documents: int = 0
    is_export: bool = False
    """Whether it is the folder of a `records` output, which a run reads without any keys."""
    has_validation_files: bool = False

    @property
    def has_validation(self) -> bool:
        return "validation" in self.keys or self.has_validation_files

    @property
    def places(self) -> list[str]:
        place = self.keys.get("path") or self.keys["hf_dataset"]
        return list(map(redact, place if isinstance(place, list) else [place]))

    def set_prompt_template(self, template: str) -> None:
        """Put it in the place of `prompt_field`."""
        self.keys = {"prompt_template" if key == "prompt_field" else key: value for key, value in self.keys.items()}
        self.keys["prompt_template"] = template


@dataclass(frozen=True)
class Skipped:
    paths: list[str]
    reason: str


@dataclass(frozen=True)
class Benchmarks:
    entries: list[dict[str, Any]]
    """For `decontaminate`."""
    why_off: str = ""
    """Set if the file has them only as a comment."""


@dataclass
class Findings:
    sources: list[FoundSource] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    evaluation: list[FoundSource] = field(default_factory=list)
    """The test data among what is skipped."""

    def skip(self, paths: list[str], reason: str) -> None:
        if same := next((skipped for skipped in self.skipped if skipped.reason == reason), None):
            same.paths.extend(paths)
        elif paths:
            self.skipped.append(Skipped(paths, reason))

"""Chooses a tokenizer, tries each source that was found, and writes the blend file."""

import copy
import math
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.errors import BlendFileError, DataError, explaining, redact
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.results import SourcePlan
from tokenblend.spec.loading import absolute
from tokenblend.spec.source_options import keys_of
from tokenblend.store.layout import Store
from tokenblend.tools.init.blend_text import DESCRIBED, blend_text
from tokenblend.tools.init.found import PLAIN_TEMPLATE, RECORD_KINDS, Benchmarks, Findings, FoundSource, Skipped
from tokenblend.tools.init.search import search
from tokenblend.tools.plan import plan
from tokenblend.tools.preview import SourcePreview, preview
from tokenblend.wording import some_of

# Both are open to all, and have a fast engine.
TEXT_TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOOLS_TEMPLATE = (
    "{% if bos_token != '<|im_start|>' %}{{ raise_exception('it is for SmolLM2; remove `chat_template`') }}{% endif %}"
    "{% if tools %}<|im_start|>system\nYou may call these tools:\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""That of `CHAT_TOKENIZER` has no place for tools. This one fails if it is left in the file with another tokenizer."""
_TOOLS_NOTE = (
    "The tokenizer's chat template has no place for tools, so the file sets `chat_template`. Remove that if you "
    "replace the tokenizer."
)
_TOLERANCES = (0.01, 0.1)
_MASKED = ("chat", "alpaca", "pairs")
_SAMPLES = 20
_BENCHMARK_KEYS = (
    *("path", "hf_dataset", "config", "split", "records_field", "text_unit"),
    *keys_of("content", "prompt", "response", "chosen", "rejected"),
)
_MOST_BENCHMARK_BYTES = 32 << 20
_VALIDATION_SHARE, _MOST_VALIDATION_SHARE = 0.01, 0.05
_LEAST_VALIDATION_TOKENS, _ENOUGH_VALIDATION_TOKENS, _MOST_VALIDATION_TOKENS = 200, 20_000, 5_000_000


@dataclass(frozen=True)
class Draft:
    file: str | None
    """None when nothing could be a source."""
    tokenizer: str | None
    sources: list[FoundSource]
    skipped: list[Skipped]
    warnings: list[str]
    decontaminate: list[dict[str, Any]] = field(default_factory=list)
    """The entries that the file has in force."""


def init(paths: Sequence[str], file: str, tokenizer: str | None) -> Draft:
    """Write a blend file for the data at `paths`. Nothing else is left behind."""
    file = _free_path(file)
    if tokenizer and os.path.exists(os.path.expanduser(tokenizer)):
        tokenizer = absolute(tokenizer, os.getcwd())
    with explaining(), tempfile.TemporaryDirectory(prefix="tokenblend-init-") as scratch:
        store = Store(Folder(f"{scratch}/store"))
        findings = search(paths, store)
        if not findings.sources:
            return Draft(None, None, [], findings.skipped, [])
        if tokenizer:
            name, why = tokenizer, "It must be the tokenizer of your model."
        else:
            name, why = _default_tokenizer(findings)
        has_template = bool(pin_tokenizer(name, store, False).tokenizer.chat_templates)
        top = {"tokenizer": name, "output_dir": f"{scratch}/out", "store": store.root.url}
        trial = _Trial(top, copy.deepcopy(findings), [])
        sources = trial.passing(tokenizer, has_template)
        if name == CHAT_TOKENIZER and trial.has_lost_tools:
            top["chat_template"], why = _TOOLS_TEMPLATE, f"{why} {_TOOLS_NOTE}"
            trial = _Trial(top, findings, [_TOOLS_NOTE])
            sources = trial.passing(tokenizer, has_template)
        findings = trial.findings
        if not sources:
            return Draft(None, None, [], findings.skipped, trial.warnings)
        sources = _of_one_blend(sources, findings)
        trial.warnings.extend(f"{source.name}: {note}" for source in sources for note in source.notes)
        benchmarks = trial.benchmarks(sources)
    written = top | {"output_dir": _free_output_dir(file), "outputs": _outputs(sources)}
    text = blend_text(written, why, sources, benchmarks, findings.skipped, os.path.dirname(file))
    if len(text.encode()) > LIMITS.blend_file_bytes:
        unwanted = some_of(path for skipped in findings.skipped for path in skipped.paths)
        raise DataError(
            "No glob tells the sources' files from those among them, and a list would be over the 1 MiB that a blend "
            f"file may have. Give each source a folder of its own, without what was skipped: {unwanted or 'nothing'}."
        )
    with explaining():
        os.makedirs(os.path.dirname(file), exist_ok=True)
        with open(file, "x", encoding="utf-8") as stream:
            stream.write(text)
    return Draft(
        file, name, sources, findings.skipped, trial.warnings, [] if benchmarks.why_off else benchmarks.entries
    )


def _of_one_blend(sources: list[FoundSource], findings: Findings) -> list[FoundSource]:
    """Keep the largest group of sources that one trainer can read."""
    groups: dict[str, list[FoundSource]] = {}
    for source in sources:
        groups.setdefault(source.kind if source.kind in RECORD_KINDS else "tokens", []).append(source)
    kept = max(groups.values(), key=lambda group: sum(source.tokens for source in group))
    for source in sources:
        if source not in kept:
            what = DESCRIBED[source.kind].partition(".")[0]
            findings.skip(source.places, f"{what}, for another trainer. Give it to `init` alone, with another --output")
    return kept


def _outputs(sources: list[FoundSource]) -> list[Any]:
    if fields := list(dict.fromkeys(name for source in sources for name in source.reference_fields)):
        return [{"records": {"fields": fields}}]
    if sources[0].kind in RECORD_KINDS:
        return ["records"]
    return ["hf" if any(source.kind in _MASKED for source in sources) else "megatron"]


def _free_path(file: str) -> str:
    file = absolute(file, os.getcwd())
    if "://" in file:
        raise BlendFileError(f"--output must be a local file, and {redact(file)} is not.")
    if os.path.lexists(file):
        raise BlendFileError(f"{file} exists, and `init` never overwrites. Name a new file with --output.")
    return file


def _free_output_dir(file: str) -> str:
    """Name a folder in out/ that is not there yet, so that a run replaces no other blend."""
    stem = Path(file).stem
    name, number = f"out/{stem}", 1
    while (Path(file).parent / name).exists():
        number += 1
        name = f"out/{stem}-{number}"
    return name


def _default_tokenizer(findings: Findings) -> tuple[str, str]:
    if any(source.kind == "tokens" and "tokenized_with" not in source.keys for source in findings.sources):
        return TEXT_TOKENIZER, "The header of the llm.c shards says that GPT-2's tokenizer made them."
    if any(source.kind in _MASKED + RECORD_KINDS for source in findings.sources):
        return CHAT_TOKENIZER, "A stand-in that has a chat template. Replace it with the tokenizer of your model."
    return TEXT_TOKENIZER, "A stand-in. Replace it with the tokenizer of your model: a Hub id or a folder."


def _validation_documents(tokens: int, shown: SourcePreview) -> int:
    """Choose how many documents a source of so many tokens holds out: none if it cannot spare them."""
    texts = {"".join(part.text for part in sample.stretches) for sample in shown.samples}
    if not shown.documents or 2 * len(texts) <= len(shown.samples):  # the copies of a held-out text are dropped too
        return 0
    tokens_each = shown.tokens / shown.documents
    wanted = min(max(_VALIDATION_SHARE * tokens, _ENOUGH_VALIDATION_TOKENS), _MOST_VALIDATION_TOKENS)
    documents = min(math.ceil(wanted / tokens_each), int(_MOST_VALIDATION_SHARE * tokens / tokens_each))
    return documents if documents * tokens_each >= _LEAST_VALIDATION_TOKENS else 0


@dataclass(frozen=True)
class _Trial:
    """Puts each source through `plan` and `inspect`, so that the file holds only what runs."""

    top: dict[str, str]
    findings: Findings
    warnings: list[str]

    def passing(self, given_tokenizer: str | None, has_template: bool) -> list[FoundSource]:
        return [source for source in self.findings.sources if self._passes(source, given_tokenizer, has_template)]

    @property
    def has_lost_tools(self) -> bool:
        said = [*self.warnings, *(skipped.reason for skipped in self.findings.skipped)]
        return any(re.search("template left out (a|the) tool", text) for text in said)

    def _passes(self, source: FoundSource, given_tokenizer: str | None, has_template: bool) -> bool:
        try:
            if not source.is_export:
                self._fit_to_tokenizer(source, given_tokenizer, has_template)
            self._measure(source)
        except (DataError, BlendFileError) as error:
            self.findings.skip(source.places, str(error).rstrip("."))
            return False
        return True

    def benchmarks(self, sources: list[FoundSource]) -> Benchmarks:
        """Offer the evaluation data for `decontaminate`. It is in force if a run can do that at little cost."""
        evaluation = [found for found in self.findings.evaluation if found.kind != "tokens"]
        entries = [
            {"name": found.name} | {key: value for key, value in found.keys.items() if key in _BENCHMARK_KEYS}
            for found in evaluation
        ]
        if not entries:
            return Benchmarks([])
        if sum(found.input_bytes for found in evaluation) > _MOST_BENCHMARK_BYTES:
            return self._off(entries, "It is large, and its index is held in memory.")
        listed = [{"name": source.name, **source.keys} for source in sources]
        try:
            planned = plan(self.top | {"sources": listed, "decontaminate": entries}).sources
        except (DataError, BlendFileError) as error:
            return self._off(entries, str(error))
        if failed := next((source for source in planned if source.error), None):
            return self._off(entries, f"With it, {failed.name} would fail: {failed.error}")
        return Benchmarks(entries)

    def _off(self, entries: list[dict[str, Any]], why: str) -> Benchmarks:
        self.warnings.append(f"The evaluation data is under `decontaminate` only as a comment. {why}")
        return Benchmarks(entries, why)

    def _fit_to_tokenizer(self, source: FoundSource, given_tokenizer: str | None, has_template: bool) -> None:
        if "tokenized_with" in source.keys:
            if not given_tokenizer:
                raise DataError("token shards that do not say which tokenizer made them. Name it with --tokenizer")
            source.keys["tokenized_with"] = given_tokenizer
            source.notes.append("The shards do not say which tokenizer made them. Check `tokenized_with`.")
        if source.kind in ("chat", *RECORD_KINDS) and source.layout == "messages" and not has_template:
            raise DataError(
                f"conversations, and {self.top['tokenizer']} has no chat template. Name another with --tokenizer"
            )
        plain_template = source.keys.pop(PLAIN_TEMPLATE, None)
        if source.kind in ("alpaca", "pairs"):
            source.keys["prompt_format"] = "chat" if has_template else "plain"
        elif source.kind in RECORD_KINDS and source.layout == "texts":
            if has_template:
                source.keys["prompt_format"] = "chat"
            elif source.kind != "prompts" and not source.keys.keys().isdisjoint(keys_of("prompt")):
                source.keys["separator"] = "\n"
        if plain_template and source.layout != "messages" and source.keys.get("prompt_format") != "chat":
            source.set_prompt_template(plain_template)

    def _blend(self, source: FoundSource, **keys: Any) -> dict[str, Any]:
        return self.top | {"sources": [{"name": source.name, **source.keys, **keys}]}

    def _measure(self, source: FoundSource) -> None:
        found = plan(self._blend(source))
        if "incomplete: allow" in (found.sources[0].error or ""):
            source.keys["incomplete"] = "allow"
            source.notes.append("Files are missing or empty, which `incomplete: allow` accepts. Fetch them if you can.")
            found = plan(self._blend(source))
        planned: SourcePlan = found.sources[0]
        doubts = [text for text in (planned.error, *found.warnings) if text and "`max_bad_fraction`" in text]
        for tolerance in _TOLERANCES if doubts else ():
            retried = plan(self._blend(source, max_bad_fraction=tolerance))
            if not retried.sources[0].error and not any("`max_bad_fraction`" in text for text in retried.warnings):
                source.keys["max_bad_fraction"], planned = tolerance, retried.sources[0]
                places = some_of((line.strip() for line in doubts[0].splitlines()[1:]), 1)
                source.notes.append(f"It has bad records, which `max_bad_fraction` lets a run skip and list: {places}.")
                break
        if planned.error:
            raise DataError(planned.error)
        source.files, source.input_bytes, source.tokens = planned.files, planned.input_bytes, planned.available_tokens
        source.documents = planned.available_documents
        [shown] = preview(self._blend(source), _SAMPLES, (), {})
        if shown.error:
            raise DataError(shown.error)
        may_hold_out = not source.has_validation and not source.is_export  # a student trains on all of an export
        if may_hold_out and (documents := _validation_documents(source.tokens, shown)):
            source.keys["validation"] = {"documents": documents}
        source.sample = next(iter(shown.samples), None)
        self.warnings.extend(f"{source.name}: {text}" for text in shown.warnings if not text.startswith("bad record"))

"""Chooses a tokenizer, tries each source that was found, and writes the blend file."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenblend.documents.tokenizer.pinning import pin_tokenizer
from tokenblend.errors import BlendFileError, DataError, explaining, redact
from tokenblend.fs.folder import Folder
from tokenblend.limits import LIMITS
from tokenblend.results import SourcePlan
from tokenblend.spec.loading import absolute
from tokenblend.store.layout import Store
from tokenblend.tools.init.blend_text import blend_text
from tokenblend.tools.init.found import PLAIN_TEMPLATE, Findings, FoundSource, Skipped
from tokenblend.tools.init.search import search
from tokenblend.tools.plan import plan
from tokenblend.tools.preview import SourcePreview, preview
from tokenblend.wording import some_of

# Both are open to all, and have a fast engine.
TEXT_TOKENIZER = "openai-community/gpt2"
CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOLERANCES = (0.01, 0.1)
_MASKED = ("chat", "alpaca", "pairs")
_SAMPLES = 20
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
        trial = _Trial({"tokenizer": name, "output_dir": f"{scratch}/out", "store": store.root.url}, findings, [])
        sources = [source for source in findings.sources if trial.passes(source, tokenizer, has_template)]
    if not sources:
        return Draft(None, None, [], findings.skipped, trial.warnings)
    outputs = sorted({"hf" if source.kind in _MASKED else "megatron" for source in sources}, reverse=True)
    top = {"tokenizer": name, "output_dir": _free_output_dir(file), "outputs": outputs}
    text = blend_text(top, why, sources, findings.skipped, os.path.dirname(file))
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
    return Draft(file, name, sources, findings.skipped, trial.warnings)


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
    if any(source.kind in _MASKED for source in findings.sources):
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

    def passes(self, source: FoundSource, given_tokenizer: str | None, has_template: bool) -> bool:
        try:
            self._fit_to_tokenizer(source, given_tokenizer, has_template)
            self._measure(source)
        except (DataError, BlendFileError) as error:
            place = source.keys.get("path") or source.keys["hf_dataset"]
            places = place if isinstance(place, list) else [place]
            self.findings.skip([redact(path) for path in places], str(error).rstrip("."))
            return False
        self.warnings.extend(f"{source.name}: {note}" for note in source.notes)
        return True

    def _fit_to_tokenizer(self, source: FoundSource, given_tokenizer: str | None, has_template: bool) -> None:
        if "tokenized_with" in source.keys:
            if not given_tokenizer:
                raise DataError("token shards that do not say which tokenizer made them. Name it with --tokenizer")
            source.keys["tokenized_with"] = given_tokenizer
            source.notes.append("The shards do not say which tokenizer made them. Check `tokenized_with`.")
        if source.kind == "chat" and not has_template:
            raise DataError(
                f"conversations, and {self.top['tokenizer']} has no chat template. Name another with --tokenizer"
            )
        plain_template = source.keys.pop(PLAIN_TEMPLATE, None)
        if source.kind in ("alpaca", "pairs"):
            source.keys["prompt_format"] = "chat" if has_template else "plain"
            if plain_template and not has_template:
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
        [shown] = preview(self._blend(source), _SAMPLES, (), {})
        if shown.error:
            raise DataError(shown.error)
        if "validation" not in source.keys and (documents := _validation_documents(source.tokens, shown)):
            source.keys["validation"] = {"documents": documents}
        source.sample = next(iter(shown.samples), None)
        self.warnings.extend(f"{source.name}: {text}" for text in shown.warnings if not text.startswith("bad record"))

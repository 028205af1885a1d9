"""`verify` and `inspect`: the commands that look at what has been written."""

import os
import textwrap
from argparse import Namespace

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import optional, print_json, print_table, say, tell
from tokenblend.errors import redact
from tokenblend.report.samples import Decoded
from tokenblend.tools import inspect as inspection
from tokenblend.tools import verify as verification
from tokenblend.wording import counted, short_bytes


def verify(arguments: Namespace) -> int:
    verdict = verification.verify(as_location(arguments.dir))
    if arguments.json:
        print_json(verdict)
    elif not verdict.problems:
        say(f"Version {verdict.version} is intact: {verdict.files} files, {short_bytes(verdict.size_bytes)}.")
    tell("warning", verdict.warnings)
    tell("error", map(redact, verdict.problems))
    if verdict.problems:
        tell("fix", ["`tokenblend run --force` on the blend writes these files again."])
    return int(bool(verdict.problems))


def _marked(sample: Decoded) -> str:
    text = "".join(one.text if one.trained else f"\u27e6{one.text}\u27e7" for one in sample.stretches)
    return text + (" \u2026" if sample.cut else "")


def inspect(arguments: Namespace) -> int:
    tokenizer = arguments.tokenizer
    tokenizer = as_location(tokenizer) if tokenizer and os.path.exists(os.path.expanduser(tokenizer)) else tokenizer
    found = inspection.inspect(as_location(arguments.target), arguments.samples, tokenizer)
    if arguments.json:
        print_json({"datasets": found})
        return 0
    rows = [(one.name, one.format, f"{one.tokens:,}", optional(one.documents, ",")) for one in found]
    print_table(("dataset", "format", "tokens", "documents"), rows, (0, 1))
    if any(not stretch.trained for one in found for sample in one.samples for stretch in sample.stretches):
        say("\n\u27e6Text in these brackets\u27e7 is masked.")
    for one in found:
        for sample in one.samples:
            say(f"\n{one.name}, {counted(sample.tokens, 'token')}:\n{textwrap.indent(_marked(sample), '  ')}")
    return 0

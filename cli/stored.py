"""`merge`, `verify`, `inspect` and `gc`: the commands that work on what has been written."""

import os
import re
import textwrap
from argparse import Namespace

from tokenblend import collection, inspection, verification
from tokenblend.cli.output import optional, print_json, print_table, say, tell
from tokenblend.decoding import Decoded
from tokenblend.errors import BlendFileError, redact
from tokenblend.joining import join_prefixes
from tokenblend.spec.loading import absolute
from tokenblend.storage.folder import Folder
from tokenblend.store import Store
from tokenblend.wording import counted, short_bytes


def _place(path: str) -> str:
    return absolute(path, os.getcwd())


def merge(arguments: Namespace) -> int:
    *inputs, output = (re.sub(r"\.(bin|idx)$", "", _place(path)) for path in [*arguments.prefixes, arguments.output])
    # A shell glob names each dataset twice, by its .bin and its .idx.
    inputs = [
        one
        for one, given in zip(inputs, arguments.prefixes, strict=True)
        if not (given.endswith(".idx") and f"{given[:-4]}.bin" in arguments.prefixes)
    ]
    joined = join_prefixes(inputs, output)
    if arguments.json:
        print_json({"prefix": redact(output), "tokens": joined.tokens, "documents": joined.index.documents})
    else:
        say(f"Wrote {joined.tokens:,} tokens in {counted(joined.index.documents, 'document')} to {redact(output)}.")
    return 0


def verify(arguments: Namespace) -> int:
    verdict = verification.verify(_place(arguments.dir))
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
    tokenizer = _place(tokenizer) if tokenizer and os.path.exists(os.path.expanduser(tokenizer)) else tokenizer
    found = inspection.inspect(_place(arguments.target), arguments.samples, tokenizer)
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


def gc(arguments: Namespace) -> int:
    if not (store := arguments.store or os.environ.get("TOKENBLEND_STORE")):
        raise BlendFileError(
            "Name the store with --store. By default it is tokenblend-store, beside the output folder."
        )
    forget = tuple(name if re.fullmatch(r"[0-9a-f]{20}", name) else _place(name) for name in arguments.forget)
    policy = collection.Policy(arguments.delete, arguments.keep_versions, forget, arguments.drop_chunks, arguments.wait)
    found = collection.collect(Store(Folder(_place(store))), policy)
    if arguments.json:
        print_json(found)
    else:
        for verb, versions in (("keep", found.kept_versions), ("forget", found.forgotten)):
            for version in versions:
                say(f"{verb:6}  {version}")
        print_table(
            ("unused", "files", "size"),
            [(kind, f"{count:,}", short_bytes(found.size_bytes[kind])) for kind, count in (+found.files).items()],
        )
        total = short_bytes(found.size_bytes.total())
        say(f"\nFreed {total}." if found.deleted else f"\nNothing was deleted; --delete would free {total}.")
    tell("warning", found.warnings)
    if found.blocked_by_runs:
        tell(
            "warning",
            [f"{counted(found.blocked_by_runs, 'run')} may need any of this. Try again later, or add --wait SECONDS."],
        )
    return 0

"""Carries out `merge` and `gc`: the commands that change what has been written."""

import os
import re
from argparse import Namespace

from tokenblend.cli.arguments import as_location
from tokenblend.cli.output import print_json, print_table, say, short_path, tell
from tokenblend.errors import BlendFileError, DataError, redact
from tokenblend.fs.folder import Folder
from tokenblend.spec.loading import load_spec
from tokenblend.store.layout import CURRENT, Store, version_name
from tokenblend.store.manifest import open_version, read_current
from tokenblend.tools.concatenate import join_prefixes
from tokenblend.tools.gc import Collected, Policy, collect
from tokenblend.tools.gc_versions import registration_problem
from tokenblend.tools.store_usage import Usage
from tokenblend.wording import counted, short_bytes, some_of

_MOST_BLENDS = 12


def merge(arguments: Namespace) -> int:
    *inputs, output = (
        re.sub(r"\.(bin|idx)$", "", as_location(path)) for path in [*arguments.prefixes, arguments.output]
    )
    # A shell glob names each dataset twice, by its .bin and its .idx.
    inputs = [
        prefix
        for prefix, given in zip(inputs, arguments.prefixes, strict=True)
        if not (given.endswith(".idx") and f"{given[:-4]}.bin" in arguments.prefixes)
    ]
    joined = join_prefixes(inputs, output)
    if arguments.json:
        print_json({"prefix": redact(output), "tokens": joined.tokens, "documents": joined.index.documents})
    else:
        say(f"Wrote {joined.tokens:,} tokens in {counted(joined.index.documents, 'document')} to {redact(output)}.")
    return 0


def _places_of(target: str) -> tuple[str, str]:
    """Find the store and the output folder of a blend file, an output folder or a version, which must be registered."""
    location = as_location(target)
    is_file = location.endswith((".yaml", ".yml", ".json")) or os.path.isfile(location)
    if is_file or ("://" not in location and not os.path.isdir(location)):
        spec = load_spec(location if is_file else target)  # else a shipped blend, or the message that there is none
        store, output, found = spec.store, spec.blend.output_dir, read_current(Folder(spec.blend.output_dir))
    else:
        found = open_version(location)
        store, output = found[1].store, re.sub(rf"/({CURRENT}|{version_name(found[1].version)})$", "", found[0].url)
    if found and found[1].store == store and (problem := registration_problem(found[1])):
        raise DataError(problem)
    return store, output


def _print_usage(usage: list[Usage]) -> None:
    rows = [
        (
            short_path(row.blend) if row.blend else "(no blend)",
            row.source,
            *(short_bytes(size) if size else "-" for size in (row.kept_bytes, row.shared_bytes, row.unused_bytes)),
        )
        for row in usage
    ]
    print_table(("blend", "source", "kept", "of that shared", "unused"), rows, (0, 1))


def _print_collected(found: Collected, verbose: bool) -> None:
    if verbose:
        for verb, versions in (("keep", found.kept_versions), ("forget", found.forgotten)):
            for version in versions:
                say(f"{verb:6}  {short_path(version)}")
        say()
        _print_usage(found.usage)
        say()
    elif not found.deleted:
        largest = sorted(found.usage_by_blend, key=lambda row: -row.kept_bytes - row.unused_bytes)
        _print_usage(largest[:_MOST_BLENDS])
        smaller = f"And {counted(len(largest) - _MOST_BLENDS, 'smaller blend')}. " if largest[_MOST_BLENDS:] else ""
        say(f"{smaller}--verbose lists each version and source.\n")
    kept = counted(len(found.kept_versions), "version")
    say(f"The store {short_path(found.store)} keeps {short_bytes(found.kept_bytes)} for {kept}.")
    if found.forgotten:
        verb, versions = "Forgot" if found.deleted else "Would forget", list(map(short_path, found.forgotten))
        say(f"{verb} {counted(len(versions), 'version')}: {some_of(versions, 3)}.")
    if not found.files.total():
        say("Nothing was deleted, and nothing is unused.")
        return
    kinds = some_of((f"{kind} {short_bytes(size)}" for kind, size in (+found.size_bytes).most_common()), 3)
    total = f"{short_bytes(found.size_bytes.total())} in {counted(found.files.total(), 'file')}"
    total += f" ({kinds})" if kinds else ""
    say(f"Freed {total}." if found.deleted else f"Nothing was deleted; --delete would free {total}.")


def gc(arguments: Namespace) -> int:
    store, output = _places_of(arguments.target) if arguments.target else (os.environ.get("TOKENBLEND_STORE"), None)
    store = arguments.store or store
    if not store:
        raise BlendFileError("Name a blend file or an output folder, or the store itself with --store.")
    forget = tuple(name if re.fullmatch(r"[0-9a-f]{20}", name) else as_location(name) for name in arguments.forget)
    policy = Policy(
        delete=arguments.delete,
        keep_versions=arguments.keep_versions,
        forget=forget,
        drop_chunks=arguments.drop_chunks,
        wait_seconds=arguments.wait,
        blend_output=output,
        drop_predictions=arguments.drop_predictions,
        drop_scores=arguments.drop_scores,
    )
    found = collect(Store(Folder(as_location(store))), policy)
    if arguments.json:
        print_json(found)
    else:
        _print_collected(found, arguments.verbose)
    tell("warning", found.warnings)
    if found.blocked_by_runs:
        tell(
            "warning",
            [f"{counted(found.blocked_by_runs, 'run')} may need any of this. Try again later, or add --wait SECONDS."],
        )
    return 0

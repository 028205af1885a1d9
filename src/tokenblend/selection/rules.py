"""The blend's rules for choosing documents, pinned: its order, `dedup`, `exclude`, `decontaminate` and so on."""

import msgspec

from tokenblend.errors import redact
from tokenblend.selection.benchmarks.stored import Benchmarks
from tokenblend.selection.filters.after import After
from tokenblend.selection.filters.exclude import read_excluded_ids
from tokenblend.selection.scores.scorers import Scorer
from tokenblend.spec.checked import Spec


class Rules(msgspec.Struct, frozen=True):
    sampling: str
    dedup: str | None
    packed_excluded: bytes
    """The excluded ids, sorted."""
    benchmarks: Benchmarks | None
    after: After | None
    warnings: list[str]
    scorers: dict[str, Scorer]

    def used_tokens(self, name: str) -> int:
        """Count what the blends in `after` took of their source of this name, which is most likely the same."""
        manifests = self.after.manifests if self.after else []
        sources = (source for manifest in manifests for source in manifest.sources)
        return sum(source.counts.tokens for source in sources if source.name == name)

    @property
    def pinned(self) -> dict[str, object]:
        """The settings of the filters that name other data, by their keys in the blend file."""
        return {"exclude": self.packed_excluded or None, "decontaminate": self.benchmarks, "after": self.after}


def resolve_rules(
    spec: Spec, benchmarks: Benchmarks | None, after: After | None, excluded: bytes | None, scorers: dict[str, Scorer]
) -> Rules:
    """`excluded` are the ids that a version recorded, in place of those that `exclude` names today."""
    blend, warnings = spec.blend, list(benchmarks.warnings) if benchmarks else []
    excluded = read_excluded_ids(blend.exclude) if excluded is None else excluded
    if isinstance(blend.exclude, str) and not excluded:
        warnings.append(f"`exclude`: {redact(blend.exclude)} lists no id, so nothing is excluded.")
    splits = after.trained_or_held_out.groups[0] if after and blend.dedup == "near" else ()
    if not all(split.origins.signatures for split in splits):
        warnings.append(
            "`after` names a blend that was made without `dedup: near`, so only its exact copies are found."
        )
    return Rules(blend.sampling, blend.dedup, excluded, benchmarks, after, warnings, scorers)

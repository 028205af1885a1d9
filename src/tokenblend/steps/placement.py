"""Warns when a blend that `extends` another would not share its store, or would undo a part of it."""

from collections.abc import Iterator

from tokenblend.errors import redact
from tokenblend.fs.folder import Folder
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import SHIPPED_BLENDS
from tokenblend.store.layout import Store
from tokenblend.store.manifest import read_current


def placement_warnings(spec: Spec) -> Iterator[str]:
    if (base := spec.base) is None:
        return
    is_shipped, file = base.file.startswith(f"{SHIPPED_BLENDS}/"), redact(base.file)
    starts_a_store = base.store != spec.store and not spec.blend.store and not _has_published(spec.store)
    if starts_a_store and (not is_shipped or _has_published(base.store)):
        yield (
            f"This blend starts an empty store, {redact(spec.store)}, and so tokenizes again what {file} has in "
            f"its own. To share that one, add `store: {redact(base.store)}`."
        )
    for key in base.undone:
        yield f"This blend's `{key}` replaces that of {file}, and does not add to it. To keep both, list both here."
    for key, places in base.overruled:
        yield f"This blend's `{key}` is overruled by what {file} sets on {places}. Set it there too, by `name`."
    if base.output_dir == spec.blend.output_dir and not spec.sweep:
        current = read_current(Folder(base.output_dir))
        if current[1].name != spec.name if current else not is_shipped:
            yield (
                f"This blend has the `output_dir` of {file}, so each replaces the other's `current` version. "
                "To keep both, give it an `output_dir` of its own."
            )


def _has_published(store: str) -> bool:
    return bool(Store(Folder(store)).published.files())

"""How far a run's steps got. The DAG fills it in; no step sees it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenblend.errors import TokenblendError
from tokenblend.spec.checked import Spec
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.select import SelectedBlend
from tokenblend.steps.versions import Published


@dataclass
class Outcome:
    spec: Spec
    blend: ResolvedBlend | None = None
    selected: SelectedBlend | None = None
    merged: dict[str, MergedSource] = field(default_factory=dict)
    failures: dict[str, TokenblendError] = field(default_factory=dict)
    new_chunks: dict[str, int] = field(default_factory=dict)
    """These three are by source."""
    published: Published | None = None
    error: TokenblendError | None = None
    """A failure that belongs to no single source."""
    parts: dict[str, "Outcome"] = field(default_factory=dict)
    """Its stages, or a sweep's variants."""
    index_changed: bool | None = None
    """None until a sweep has written its index."""

    @property
    def has_failed(self) -> bool:
        return bool(self.error or self.failures) or any(part.has_failed for part in self.parts.values())

    @contextlib.contextmanager
    def noting_error(self) -> Iterator[None]:
        try:
            yield
        except TokenblendError as error:
            logging.getLogger(__name__).debug("%s", error.trace)
            self.error = error

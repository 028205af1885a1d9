"""Makes a version's record of its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokenblend.spec.checked import Spec
from tokenblend.steps.merge import MergedSource
from tokenblend.steps.resolve import ResolvedBlend
from tokenblend.steps.source import ResolvedSource
from tokenblend.store.inputs import Header, TokenizerInputs, inputs_key, pack_inputs


@dataclass(frozen=True)
class RecordedInputs:
    key: str
    packed: bytes
    resolved: list[ResolvedSource]
    """The sources and the benchmarks that it lists."""


def record_inputs(
    spec: Spec, blend: ResolvedBlend, merged: Mapping[str, MergedSource], replaced: Mapping[str, bytes]
) -> RecordedInputs:
    """`replaced` are the tokenizer's saved files that the version publishes otherwise."""
    # A stage follows from those before it, and so from their sources too.
    stages = [spec.with_keys("", weights=spec.blend.weights | one.weights) for one in spec.blend.stages or []]
    read = {name for one in (spec, *stages) for name in one.sources}
    listed = blend.sources | {name: one.tokenized.resolved for name, one in merged.items()}  # a retry lists anew
    sources = [one for name, one in listed.items() if name in read and isinstance(one, ResolvedSource)]
    tokenizer = TokenizerInputs(
        blend.pinned.folder.rpartition("/")[2],
        blend.pinned.tokenizer,
        {name: data.decode() for name, data in sorted(replaced.items())},
    )
    header = Header(
        tokenizer,
        {one.source.name: one.recorded.inputs for one in sources},
        {one.source.name: one.recorded.inputs for one in blend.benchmarks},
        [f"{id:016x}" for id in np.frombuffer(blend.rules.packed_excluded, "<u8").tolist()],
    )
    resolved = [*sources, *blend.benchmarks]
    packed = pack_inputs(header, (files for one in resolved for files in one.recorded.lists))
    return RecordedInputs(inputs_key(header), packed, resolved)

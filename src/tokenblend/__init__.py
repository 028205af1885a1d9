"""Turn one YAML file of weighted sources into training data for Megatron, llm.c and llmq.

The names below are the whole public interface; every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError
from tokenblend.results import BlendPlan, BlendResult, SourcePlan, SourceResult

if TYPE_CHECKING:
    from tokenblend.experiments.fit import fit
    from tokenblend.flows.launch import prepare
    from tokenblend.tools.load import load
    from tokenblend.tools.plan import plan

__all__ = [
    "BlendFailed",
    "BlendFileError",
    "BlendPlan",
    "BlendResult",
    "SourcePlan",
    "SourceResult",
    "TokenblendError",
    "fit",
    "load",
    "plan",
    "prepare",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that workers and `--help` import only what they use.
    if name == "prepare":
        from tokenblend.flows.launch import prepare

        return prepare
    if name == "fit":
        from tokenblend.experiments.fit import fit

        return fit
    if name == "load":
        from tokenblend.tools.load import load

        return load
    if name == "plan":
        from tokenblend.tools.plan import plan

        return plan
    raise AttributeError(f"module 'tokenblend' has no attribute {name!r}")

"""Turn one YAML file of weighted sources into training data for Megatron, TRL and other trainers.

    plan               estimates what a blend would read and write
    prepare            tokenizes a blend and publishes it
    sweep              prepares many weightings of a blend
    fit                proposes weights from the losses of small runs
    load               opens a published blend as a dataset
    distillation_loss  compares a student's logits with the teacher's predictions in its samples

These, their errors and their results are the whole public interface; every submodule is internal.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from tokenblend.errors import BlendFailed, BlendFileError, TokenblendError
from tokenblend.light import is_light, refuse
from tokenblend.results import BlendPlan, BlendResult, SourcePlan, SourceResult

if TYPE_CHECKING:
    from tokenblend.experiments.fit import fit
    from tokenblend.flows.launch import prepare, sweep
    from tokenblend.tools.distillation_loss import distillation_loss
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
    "distillation_loss",
    "fit",
    "load",
    "plan",
    "prepare",
    "sweep",
]


# Imported on use, so that workers and `--help` import only what they need.
_MODULES = {
    "distillation_loss": "tools.distillation_loss",
    "fit": "experiments.fit",
    "load": "tools.load",
    "plan": "tools.plan",
    "prepare": "flows.launch",
    "sweep": "flows.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tokenblend' has no attribute {name!r}")
    if name not in ("load", "distillation_loss") and is_light():
        return functools.partial(refuse, name)  # only when called, so that `help` and `import *` work
    return getattr(importlib.import_module(f"tokenblend.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]

"""The light build, of `light/pyproject.toml`, only reads blends. It refuses the rest before any work."""

from typing import NoReturn

from tokenblend.errors import TokenblendError

NEEDS_WHOLE_TOOL = (
    "needs the whole tool, and this is tokenblend's light build, which has only `load` and `distillation_loss`. "
    "Install the whole tool in another environment, with `pip install .` in a checkout or `pip install git+URL`. "
    "In this one, it could change the versions of the trainer's packages."
)


def is_light() -> bool:
    """Go by the first on the path, as an import does: a trainer's image may hold another build below it."""
    from importlib.metadata import distributions

    return next((found.version.endswith("+light") for found in distributions(name="tokenblend")), False)


def refuse(name: str, /, *arguments: object, **options: object) -> NoReturn:
    raise TokenblendError(f"tokenblend.{name} {NEEDS_WHOLE_TOOL}")

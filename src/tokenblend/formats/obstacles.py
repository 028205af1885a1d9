"""What keeps a trainer's arguments from being printed, and the text that stands in their place."""

from typing import NamedTuple

_WITHHELD = "# No arguments: "


class Obstacle(NamedTuple):
    """Something that is known to hang or crash a trainer, or to give it wrong data."""

    reason: str
    """With the fix."""
    entries: tuple[str, ...] = ()
    """The entries of `trainer_arguments` that it rules out. With none, it rules out all those of its output."""
    until_copied: bool = False
    """Whether the files are sound, and only lie where the trainer cannot read them."""

    def rules_out(self, entry: str) -> bool:
        return not self.entries or entry in self.entries

    @property
    def makes_output_useless(self) -> bool:
        return not self.entries and not self.until_copied


Problem = Obstacle | str
"""Plain text is a warning: the arguments work, but something about them may surprise."""


def withheld(*reasons: str) -> str:
    """Word the reasons as comments, so that pasting them starts no trainer."""
    return "\n".join(_WITHHELD + " ".join(reason.splitlines()) for reason in reasons)


def is_withheld(arguments: str) -> bool:
    return arguments.startswith(_WITHHELD)

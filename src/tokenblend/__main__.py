"""Lets `python -m tokenblend` stand for the command. It is also the light build's command."""

import sys

from tokenblend.light import NEEDS_WHOLE_TOOL, is_light


def main() -> int:
    if is_light():
        sys.exit(f"error: The `tokenblend` command {NEEDS_WHOLE_TOOL}")
    from tokenblend.cli import main as command

    return command.main()


if __name__ == "__main__":
    sys.exit(main())

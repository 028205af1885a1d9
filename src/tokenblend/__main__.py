"""Lets `python -m tokenblend` stand for the command."""

import sys

from tokenblend.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

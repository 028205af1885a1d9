"""What the steps of one run share: its context, its progress, and the version that `--locked` makes again."""

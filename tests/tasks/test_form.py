"""Messages as a run that was started from Prefect's form gives them."""

import pytest

from tokenblend.flows.form import with_fields


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("To add 4, give --variants 12.", "To add 4, give `variants` 12."),
        ("--sweep-seed is for drawn variants", "`sweep_seed` is for drawn variants"),
        (
            "Choose a place with --store or --output-dir.",
            "Choose a place with `store` (in the blend file) or `output_dir`.",
        ),
        ("`tokenblend run --force` repairs it.", None),
        ("Start it with a larger --max-model-len.", None),
        ("There is no /data/a--force or --weights-file.", None),
    ],
)
def test_flags_become_fields_but_commands_and_paths_stay(message, expected):
    assert with_fields(message) == (expected or message) == with_fields(with_fields(message))

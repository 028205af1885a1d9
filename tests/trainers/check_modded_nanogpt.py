"""modded-nanogpt's own loader, schedule and loops, on the printed lines."""

import re

import pytest

from support import expected_ids


@pytest.fixture
def run(checkout, trainer):
    folder = str(checkout("modded-nanogpt"))
    ids = expected_ids([" a b"])[0][:2]
    return lambda lines, world_size=8: trainer("run", folder, lines, world_size, ids)


def printed_lines(project, **keys):
    """Half of the tokens are in books of " a", and half in notes of " b"."""
    books = project.write("books.jsonl", [f"{n}" + " a" * (5000 + 70 * n) for n in range(100)])
    notes = project.write("notes.jsonl", [f"{n}" + " b" * (50 + n % 150) for n in range(8000)])
    held = project.write("held.jsonl", [f"{n}" + " c" * 800 for n in range(13_500)])
    keys |= {"outputs": {"llmc": {"shard_tokens": "8M"}}, "target_tokens": "24M", "validation": {"path": held}}
    result = project.run({"path": books, "weight": 1}, {"path": notes, "weight": 1}, output_dir="it's [a]", **keys)
    return result.trainer_arguments["modded_nanogpt"]


def test_the_fix_that_it_asks_for_gives_a_whole_run_with_the_blends_shares(project, run):
    fix = dict(re.findall(r"`(\w+): (\w+)`", printed_lines(project)))
    lines = printed_lines(project, **fix)
    for world_size in (1, 8):
        found = run(lines, world_size)
        books, notes = found["counts"]
        assert books / (books + notes) == pytest.approx(0.5, abs=0.015)
        assert (books + notes) * world_size > 0.9 * 24e6


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("TRAIN_MAX_NUM_DOCS", "must match the existing size"),
        ("args.val_batch_size", "generator raised StopIteration"),
        ("args.num_scheduled_iterations", "'NoneType' object is not callable"),
    ],
)
def test_it_fails_without_any_of_the_lines(project, run, line, error):
    lines = printed_lines(project, max_document_tokens=895, overlong="split")
    with pytest.raises(RuntimeError, match=error):
        run(lines.replace(f"\n{line}", "\n# "))

"""megatron-core's own parser, dataset builder, model, reader of logits and loss, on the printed arguments."""

import statistics

import pytest

from support import EOS, texts
from support import models as tiny

models = tiny.models

RUN = "--seq-length 32 --micro-batch-size 1 --global-batch-size 4 --train-samples 16"


def sources(project):
    return [
        {"path": project.write(f"{name}.jsonl", texts(60, name, words)), "weight": weight}
        for name, words, weight in (("short", 6, 2), ("long", 30, 1))
    ]


def tokenizer_of(project):
    return str(project.out / "current" / "tokenizer")


@pytest.mark.parametrize(
    ("keys", "entry", "evaluations"),
    [
        ({}, "megatron", 0),
        ({"store": "a store"}, "megatron", 0),
        ({"trainer": {"split": "80,20,0"}}, "megatron", 1),
        ({"validation": {"documents": 10}}, "megatron", 1),
        ({"validation": {"documents": 10}}, "megatron_loss_per_source", 2),
    ],
)
def test_it_loads_the_printed_arguments_and_can_evaluate(project, trainer, keys, entry, evaluations):
    arguments = project.run(*sources(project), **keys).trainer_arguments[entry]
    loaded = trainer("load", f"{RUN} {arguments}", tokenizer_of(project))
    assert loaded["train"] >= 16
    assert len(loaded["evaluated"]) == evaluations and all(loaded["evaluated"])


def test_without_the_printed_eval_iters_it_would_evaluate_on_nothing(project, trainer):
    arguments = project.run(*sources(project)).trainer_arguments["megatron"].removesuffix(" --eval-iters 0")
    assert trainer("load", f"{RUN} {arguments}", tokenizer_of(project))["evaluated"] == [None]


def test_its_own_model_learns_and_is_evaluated_on_each_source(project, trainer):
    arguments = project.run(*sources(project), validation={"documents": 10}).trainer_arguments
    losses = trainer("train", f"{RUN} {arguments['megatron_loss_per_source']}", tokenizer_of(project))
    assert len(losses["valid"]) == 2 and max(losses["train"][-1], *losses["valid"]) < losses["train"][0] - 1


def test_its_flag_keeps_the_documents_of_a_sample_apart(project, trainer):
    arguments = project.run(*sources(project)).trainer_arguments["megatron"]
    samples = trainer("contexts", f"{RUN} {arguments} --dataloader-inter-document-masking", tokenizer_of(project))
    assert max(map(len, samples)) > 2
    for *whole, last in samples:
        assert all(ids.index(EOS) == len(ids) - 1 for ids in whole) and EOS not in last[:-1]


def distilled(project, teacher, settings=(), **keys):
    trainer = {"seq_length": 32, "global_batch_size": 4, **dict(settings)}
    return project.run(
        *sources(project), teacher={"model": teacher}, outputs=["megatron_logits"], trainer=trainer, **keys
    )


def test_a_real_teachers_loss_against_itself_is_near_zero_unless_shifted(project, trainer):
    teacher = "distilbert/distilgpt2"
    arguments = distilled(project, teacher, target_tokens=256).trainer_arguments["megatron_logits"]
    aligned = trainer("distil", arguments, tokenizer_of(project), teacher, [0, 2])
    shifted = trainer("distil", arguments, tokenizer_of(project), teacher, [0, 1], shift=1)
    print(f"Nats a token: {statistics.mean(aligned):.6f} aligned, {statistics.mean(shifted):.3f} shifted")
    assert len(aligned) == 8 and max(map(abs, aligned)) < 0.002 and min(shifted) > 0.5


def test_any_number_of_ranks_reads_its_own_samples_from_any_step(project, models, trainer):
    keys = {"target_tokens": 512, "validation": {"documents": 10}, "output_dir": "out [1]"}
    result = distilled(project, models.folder(), {"world_size": 2, "seed": 5}, **keys)
    given = result.trainer_arguments["megatron_logits"], models.folder(), models.folder()
    for rank, ranks, steps in ((0, 1, [0, 4]), (1, 2, [0, 4]), (3, 4, [2, 4])):
        losses = trainer("distil", *given, steps, rank=rank, ranks=ranks)
        assert len(losses) == len(range(*steps)) * 4 // ranks and max(map(abs, losses)) < 0.002


def test_each_stage_is_a_phase(project, models, trainer):
    stages = [{"name": "main", "target_tokens": 256}, {"name": "end", "target_tokens": 400, "weights": {"long": 5}}]
    for stage, steps in zip(distilled(project, models.folder(), stages=stages).stages, [[0, 2], [2, 5]], strict=True):
        losses = trainer("distil", stage.trainer_arguments["megatron_logits"], models.folder(), models.folder(), steps)
        assert max(map(abs, losses)) < 0.002


@pytest.mark.parametrize(
    ("added", "ranks", "message"),
    [
        ("--seed 9", 1, "Data does not align"),
        ("--micro-batch-size 2", 1, "Size does not match"),
        ("--context-parallel-size 2", 2, "not supported for packed"),
    ],
)
def test_it_stops_on_arguments_that_the_rows_do_not_fit(project, models, trainer, added, ranks, message):
    arguments = distilled(project, models.folder(), target_tokens=128).trainer_arguments["megatron_logits"]
    with pytest.raises(RuntimeError, match=message):
        trainer("distil", f"{arguments} {added}", models.folder(), models.folder(), [0, 1], ranks=ranks)

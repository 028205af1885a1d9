"""Runs in axolotl's environment: its own config, dataset loading, collators, trainer and losses, on the CPU."""

import os
import tempfile

import yaml
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.integrations.kd.topk_logprob import forward_kl
from axolotl.train import setup_model_and_trainer

TRAINING = {
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "optimizer": "adamw_torch",
    "attn_implementation": "eager",
    "bf16": False,
    "fp16": False,
    "save_strategy": "no",
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "sample_packing_sequentially": True,
}
TARGETS = ("target_token_ids", "target_logprobs", "target_mask")


def make_trainer(lines, model, settings):
    os.chdir(tempfile.mkdtemp(dir="."))
    with open("config.yaml", "w") as file:
        yaml.safe_dump({"base_model": model, **TRAINING, **yaml.safe_load(lines), **settings}, file)
    config = load_cfg("config.yaml")
    return setup_model_and_trainer(config, load_datasets(cfg=config))[0]


def train(lines, model, **settings):
    """Take two steps, and evaluate if there is validation data."""
    trainer = make_trainer(lines, model, settings)
    loss = trainer.train().training_loss
    return {"loss": loss, "eval_loss": trainer.evaluate()["eval_loss"] if trainer.eval_dataset else None}


def distil(lines, teacher, **settings):
    """Give the teacher's loss a token against itself, by the trainer and by forward_kl.py."""
    trainer = make_trainer(lines, teacher, settings)
    model, sums, tokens = trainer.model.eval(), {}, 0
    for batch in trainer.get_train_dataloader():
        shifted = batch | {name: batch[name].roll(1, 1) for name in TARGETS}
        maskless = {name: values for name, values in batch.items() if name != "attention_mask"}
        for name, inputs in (("as collated", batch), ("shifted", shifted), ("without attention_mask", maskless)):
            logits = model(**{key: values for key, values in inputs.items() if key not in (*TARGETS, "labels")}).logits
            losses = {
                f"trainer, {name}": trainer.compute_loss(model, inputs, num_items_in_batch=1),
                f"forward_kl, {name}": forward_kl.loss(logits, *(inputs[column] for column in TARGETS), 1),
            }
            sums |= {key: sums.get(key, 0) + loss.item() for key, loss in losses.items()}
        tokens += int(batch["target_mask"][..., 0].sum())
    return {"tokens": tokens, "losses": {key: total / tokens for key, total in sums.items()}}

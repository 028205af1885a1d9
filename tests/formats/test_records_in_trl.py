"""TRL's trainers take a step from the lines that are printed for a `records` export."""

import functools
import math
import re

import pytest

from support import SMOL, reference

pytestmark = pytest.mark.slow
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 0.3}}}
ROWS = [
    {
        "q": f"What is {n} doubled?",
        "answer": str(2 * n),
        "wrong": "No.",
        "good": n % 2 == 0,
        "talk": [{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": f"{n}."}],
        "asked": [{"role": "user", "content": f"Add {n}."}],
        "called": [{"role": "assistant", "content": "", "tool_calls": [CALL]}],
        "tools": [{"type": "function", "function": {"name": "add"}}] if n % 2 else None,
    }
    for n in range(8)
]
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPTS, PAIRS = {"prompt_field": "q"}, {"prompt_field": "q", "response_field": "answer"}
CHAT = {"prompt_format": "chat", "tools_field": "none"}
CASES = {
    "distillation": ("Distillation", PROMPTS | CHAT, "What is"),
    "grpo": ("GRPO", PROMPTS, "What is"),
    "gkd": ("GKD", {"content_field": "talk", "tools_field": "none"}, "Say"),
    "gkd of pairs": ("GKD", PAIRS | CHAT, "What is"),
    "sft of pairs": ("SFT", PAIRS, "doubled?\n"),
    "dpo": ("DPO", PROMPTS | {"chosen_field": "answer", "rejected_field": "wrong"}, "No."),
    "dpo with tools": (
        "DPO",
        {"prompt_field": "asked", "chosen_field": "called", "rejected_field": "wrong", "chat_template": TEMPLATE},
        '{"x": 0.3}',
    ),
    "kto": ("KTO", PAIRS | CHAT | {"label_field": "good"}, "What is"),
}


def tiny_model():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(reference(SMOL)), **sizes))


@pytest.mark.parametrize("case", CASES)
def test_the_printed_lines_take_a_step(project, monkeypatch, case):
    import torch
    import transformers

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project.root / "datasets")
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.chdir(project.root)
    trainer, keys, seen_text = CASES[case]
    result = project.run(
        {"path": project.write("a.jsonl", ROWS), **keys},
        tokenizer=SMOL,
        outputs={"records": {"fields": ["answer"]}},
        validation={"documents": 2},
        output_dir="it's [out]" if case in ("dpo with tools", "kto") else "out",
    )
    [lines] = [block for block in result.trainer_arguments["records"].split("\n\n") if f".{trainer}Trainer(" in block]

    # The lines leave every other setting to the user.
    small = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "max_steps": 1}
    small |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "learning_rate": 0.1}
    small |= {
        "GRPO": {"num_generations": 2, "max_completion_length": 3},
        "Distillation": {"max_completion_length": 3},
        "GKD": {"max_new_tokens": 3},
    }.get(trainer, {})
    lines = re.sub(r"args = (\S+Config)\(", r"args = partial(\1, **small)(", lines)
    tiny_model().save_pretrained(project.root / "model")  # DPO and KTO load their reference from there
    model, inputs, answers = transformers.AutoModelForCausalLM.from_pretrained(project.root / "model"), [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: inputs.extend(ids[0].tolist()))
    before = model.lm_head.weight.detach().clone()

    def reward(completions, answer, **_):
        answers.extend(answer)
        return list(map(float, range(len(completions))))

    scope = {"model": model, "teacher": tiny_model(), "reward": reward, "partial": functools.partial, "small": small}
    exec(lines, scope)
    trained = scope["trainer"].train()
    assert trained.global_step == 1 and math.isfinite(trained.training_loss)
    assert not torch.equal(before, model.lm_head.weight)
    assert any(seen_text in text for text in reference(SMOL).batch_decode(inputs))
    assert trainer != "GRPO" or (answers and set(answers) <= {row["answer"] for row in ROWS})

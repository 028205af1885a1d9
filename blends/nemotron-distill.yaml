# The mix for distilling Nemotron 3 Nano. Its 13 sources and their weights are NVIDIA's, from
# examples/dataset/MEGATRON_DATA_PREP.md in NVIDIA/Model-Optimizer. Set HF_TOKEN for the gated datasets.
tokenizer: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
output_dir: out/nemotron-distill
target_tokens: 1B
content_field: messages
loss_mask: false  # distillation learns from every token
max_document_tokens: 256k
sources:
  - name: pretraining
    hf_dataset: nvidia/Nemotron-Pretraining-SFT-v1
    config: Nemotron-SFT-{each}
    split: train
    each: {Code: 5, General: 20, MATH: 5}
    content_field: text
    max_samples: 10M
    weight: 30
  - name: math-v2
    hf_dataset: nvidia/Nemotron-Math-v2
    split: high_part00
    weight: 10
  - name: math-v3
    hf_dataset: nvidia/Nemotron-SFT-Math-v3
    files: data/train.jsonl
    weight: 17
  - name: programming
    hf_dataset: nvidia/Nemotron-SFT-Competitive-Programming-v2
    files: data/competitive_programming_{each}_00.jsonl
    each: {python: 15, cpp: 5}
    weight: 20
  - name: stem
    hf_dataset: nvidia/Nemotron-Post-Training-Dataset-v1
    config: default
    split: stem
    max_samples: 5M
    weight: 8
  - name: science
    hf_dataset: nvidia/Nemotron-Science-v1
    files: data/{each}.jsonl
    each: {MCQ: 3, RQA: 2}
    weight: 5
  - name: chat
    hf_dataset: nvidia/Nemotron-SFT-Instruction-Following-Chat-v2
    files: data/{each}.jsonl
    each: {reasoning_on: 3, reasoning_off: 2}
    weight: 5
  - name: tool-calling
    hf_dataset: nvidia/Nemotron-Agentic-v1
    files: data/tool_calling.jsonl
    weight: 5

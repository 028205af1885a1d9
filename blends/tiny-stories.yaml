# TinyStories, for llmq.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/tiny-stories
outputs: [llmq]
sources:
  - name: tiny-stories
    hf_dataset: roneneldan/TinyStories
    split: train
    validation: {split: validation}

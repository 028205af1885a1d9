# A billion tokens from FineWeb's 10B sample, for llmq. For more, add --target-tokens.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/fineweb
target_tokens: 1B
outputs: [llmq]
sources:
  - name: fineweb
    hf_dataset: HuggingFaceFW/fineweb
    config: sample-10BT
    split: train
    validation: {tokens: 10M}

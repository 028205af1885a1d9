# Shakespeare's plays: a small set for a first llmq run.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/tiny-shakespeare
outputs: [llmq]
sources:
  - name: tiny-shakespeare
    hf_dataset: Trelis/tiny-shakespeare
    split: train
    content_field: Text
    validation: {split: test}

# LIMO for fine-tuning with llmq: one problem per row of 16,383 tokens, trained on the solution.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/limo
outputs: [{llmq: {pad_to: 16383}}]
sources:
  - name: limo
    hf_dataset: GAIR/LIMO
    split: train
    prompt_field: question
    response_field: solution
    max_document_tokens: 16383
    overlong: truncate
    validation: {documents: 40}

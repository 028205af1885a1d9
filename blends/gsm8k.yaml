# GSM8K for fine-tuning with llmq: one problem per row of 512 tokens, trained on the answer.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/gsm8k
outputs: [{llmq: {pad_to: 512}}]
sources:
  - name: gsm8k
    hf_dataset: openai/gsm8k
    config: main
    split: train
    prompt_field: question
    response_field: answer
    max_document_tokens: 512
    overlong: truncate
    validation: {split: test}

# Three small made-up sources that ship with the package. Try: tokenblend run quickstart --target-tokens 10k
tokenizer: openai-community/gpt2
output_dir: out/quickstart
target_tokens: 20k
validation: {documents: 10}
sources:
  - name: stories
    path: quickstart/stories.jsonl
    weight: 55
  - name: code
    path: quickstart/code.jsonl
    weight: 35
  - name: arithmetic
    path: quickstart/arithmetic.jsonl
    prompt_field: question
    response_field: answer
    loss_mask: false
    weight: 10

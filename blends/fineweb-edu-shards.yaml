# llm.c's FineWeb-Edu token shards (dev/data/edu_fineweb.sh in karpathy/llm.c), split into documents for Megatron.
# They hold GPT-2 ids, so another --tokenizer must have GPT-2's vocabulary. All of them make 100B tokens.
tokenizer: openai-community/gpt2
output_dir: out/fineweb-edu-shards
target_tokens: 10B
sources:
  - name: fineweb-edu
    hf_dataset: karpathy/fineweb-edu-100B-gpt2-token-shards
    files: edu_fineweb_train_*.bin
    format: llmc
    validation: {files: edu_fineweb_val_000000.bin}

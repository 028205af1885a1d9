# Nemotron-CC's seven quality splits, with code and mathematics. The names and weights are the Marin project's.
# Needs the `s3` extra, AWS credentials for Common Crawl's bucket, and HF_TOKEN for StarCoderData.
tokenizer: Qwen/Qwen3-8B
output_dir: out/nemotron-cc
target_tokens: 10B
validation: {tokens: 1M}
sources:
  - name: hq_actual
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=high/kind=actual/**/*.jsonl.*
    weight: 0.91351
  - name: hq_synth
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=high/kind=synthetic/**/*.jsonl.*
    weight: 2.72
  - name: medium_high
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=medium-high/**/*.jsonl.*
    weight: 0.82471
  - name: medium
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=medium/**/*.jsonl.*
    weight: 3.38
  - name: medium_low
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=medium-low/**/*.jsonl.*
    weight: 1.54
  - name: low_actual
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=low/kind=actual/**/*.jsonl.*
    weight: 0.70123
  - name: low_synth
    path: s3://commoncrawl/contrib/Nemotron/Nemotron-CC/data-jsonl/quality=low/kind=synthetic/**/*.jsonl.*
    weight: 0.62771
  - name: starcoderdata
    hf_dataset: bigcode/starcoderdata
    files: "*/*.parquet"
    content_field: content
    weight: 0.25
  - name: proofpile_2
    hf_dataset: EleutherAI/proof-pile-2
    files: "{algebraic-stack,arxiv,open-web-math}/train/*.jsonl.zst"
    weight: 0.055

# The 20 clusters of ClimbMix, for llmq. Its script draws documents by these weights; here they share out tokens.
# The settings follow scripts/tokenize_data.py in IST-DASLab/llmq.
tokenizer: Qwen/Qwen2.5-0.5B
output_dir: out/climbmix
target_tokens: 1B
outputs: [llmq]
sources:
  - name: cluster
    hf_dataset: gvlassis/ClimbMix
    config: cluster_id={each}
    split: train
    validation: {tokens: 500k}  # of each cluster: 10M in all
    each: {1: 86, 2: 121, 3: 145, 4: 386, 5: 189, 6: 1778, 7: 1673, 8: 117, 9: 81, 10: 734,
           11: 156, 12: 2568, 13: 90, 14: 28, 15: 23, 16: 728, 17: 702, 18: 227, 19: 116, 20: 51}

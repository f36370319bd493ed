# @package _global_
# Four models' whole MoE layers as one rank serves them, from decode to prefill.
defaults:
  - override /model: moe_shapes
  - override /recipe: fp8_block
  - override /provider: [gemmexp, torch, deepgemm, vllm, sglang_triton, transformers]

op: moe
variant: layer_fwd
layers: [qwen3_30b_a3b, qwen3_235b_a22b, deepseek_v3, mixtral_8x7b]
m: [1, 16, 256, 2048, 8192]
routing: random
microbatches: null

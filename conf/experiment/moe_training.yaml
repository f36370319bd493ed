# @package _global_
# Two models' whole MoE layers as one rank trains them.
defaults:
  - override /model: moe_shapes
  - override /recipe: fp8_block
  - override /provider: [gemmexp, torch, transformers, liger]

op: moe
variant: layer_step
layers: [qwen3_30b_a3b, deepseek_v3_training]
m: 8192
routing: random
microbatches: 8
grad_dtype: bf16

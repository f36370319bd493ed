# @package _global_
# DeepSeek-V3's routed experts as one rank trains them.
defaults:
  - override /model: deepseek_v3_experts
  - override /recipe: fp8_block
  - override /provider: [gemmexp, triton, torch, deepgemm, reference]

op: grouped
variant: [fwd, dgrad, wgrad, layer_step]
m: 65536 # 8192 tokens, each sent to 8 experts
ep: [64, 32] # 4 and 8 local experts
microbatches: 32
cpu_only: [reference]

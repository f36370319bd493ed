# @package _global_
# DeepSeek-V3's routed experts as one rank serves them: few rows, unevenly spread.
defaults:
  - override /model: deepseek_v3
  - override /recipe: fp8_block
  - override /provider: [gemmexp, deepgemm, humming, reference]

op: grouped
variant: fwd
layers: [experts_gate_up, experts_down]
m: [32, 64, 128, 256, 512, 1024, 2048, 4096]
ep: 8 # 32 local experts
routing: random
cpu_only: [reference]

# @package _global_
# Llama-3-70B's projections with 4-bit weights, from decode to prefill. Also try recipe=w4a16_asym, mxfp4a16 and w4afp8.
defaults:
  - override /model: llama3_70b
  - override /recipe: w4a16
  - override /provider: [gemmexp, humming, vllm, torch, reference]

op: gemm
layers: [o, qkv, gate_up, down]
m: [1, 4, 16, 64, 128, 256, 1024, 4096]
cpu_only: [reference]

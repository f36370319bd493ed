# @package _global_
# Per-tensor FP8 on Llama's projections. Also try recipe=fp8_tensor_e5m2 and recipe=fp8_rowwise.
defaults:
  - override /model: llama_fp8_shapes
  - override /recipe: fp8_tensor
  - override /provider: [gemmexp, torch, reference]

op: gemm
m: [512, 2048, 4096]
cpu_only: [reference]

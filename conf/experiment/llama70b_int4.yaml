# @package _global_
# Llama-3-70B's projections with int4 weights, at decode sizes. Also try recipe=s4s4 and recipe=s8s8.
defaults:
  - override /model: llama3_70b
  - override /recipe: s8s4
  - override /provider: [gemmexp, humming, torch, reference]

op: gemm
layers: [o, qkv, gate_up, down]
m: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
cpu_only: [reference]

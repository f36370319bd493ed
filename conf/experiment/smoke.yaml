# @package _global_
# One small weight at a decode size and a larger one: does this installation work?
defaults:
  - override /provider: [gemmexp, torch, reference]

op: gemm
variant: [matmul, layer]
shapes: [small:256:384]
m: [16, 256]

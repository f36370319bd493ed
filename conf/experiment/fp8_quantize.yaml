# @package _global_
# Quantizers alone, against PyTorch's bare cast. Any other recipe works too.
defaults:
  - override /model: quantize_shapes
  - override /recipe: fp8_tensor
  - override /provider: [gemmexp, torch, inductor, reference]

op: quantize
variant: [plain, ring, dual]
cpu_only: [reference]

# @package _global_
# A dropless mixture of experts as MegaBlocks trains it: the six GEMMs of its two layers, and the routing.
defaults:
  - override /model: megablocks_shapes
  - override /recipe: fp16
  - override /provider: [gemmexp, triton, torch, stk, reference]

op: block_sparse
variant: [up_fwd, up_dgrad, up_wgrad, down_fwd, down_dgrad, down_wgrad, route]
cpu_only: [reference]

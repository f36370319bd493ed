# @package _global_
# Every variant once, on small uneven experts: does this installation work?
defaults:
  - override /provider: [gemmexp, torch, reference]

op: grouped
variant: [fwd, dgrad, wgrad, layer_fwd, layer_step]
shapes: [small:256:384]
m: 256
groups: 4
routing: random
microbatches: 2

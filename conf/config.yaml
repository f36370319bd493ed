# Every key is described in docs/configuration.md.
defaults:
  - _self_
  - model: square
  - recipe: fp8_block
  - provider: [gemmexp, torch]
  - timing: cold
  - override hydra/output: launches

# What to measure. From `variant` to `routing`, a key takes one value or a list.
op: gemm
variant: null # the op's first
shapes: null # NAME:N:K, in place of the model's layers
layers: null # all of them
m: 4096
tp: 1
ep: 1
groups: null # the model's experts over ep
routing: uniform
splits: null # the rows of each expert, in place of m, groups and routing
top_k: null # the experts that each token goes to; the model's
activation: null # for op=moe: the model's, or swiglu
microbatches: 1 # null: layer_fwd gets its weights already quantized
bias: false
out_dtype: null # bf16, or the recipe's own 16-bit type
grad_dtype: fp32
data: normal # or uniform, outliers, zeros, checkpoint, or a safetensors file with x and w
text: null # for data=checkpoint: a file to run the model on
text_tokens: 1024 # how much of it
seed: 0
tag: null # a label for the run's rows

# How to run it.
baseline: true
profile: false # NVTX ranges for nsys and ncu
cpu_only: [] # providers to leave out when there is a GPU
device: auto
timeout_s: 300
compile_ahead: auto # or a number of processes; 0 for none
output_dir: outputs
resume: null

hydra:
  job:
    name: gemmexp

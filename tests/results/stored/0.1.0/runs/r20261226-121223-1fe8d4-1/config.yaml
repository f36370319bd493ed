op: gemm
variant: matmul
shapes: null
layers: [qkv, o]
m: [16, 32]
tp: 1
ep: 1
groups: null
routing: uniform
splits: null
microbatches: 1
bias: false
out_dtype: null
grad_dtype: fp32
data: normal
seed: 0
baseline: true
profile: false
cpu_only: null
device: cpu
timeout_s: 300
compile_ahead: 0
output_dir: outputs
resume: null
model:
  name: mixtral_8x7b
  experts: 8
  top_k: 2
  layers:
    qkv: {n: 6144, k: 4096, count: 32, split: n, heads: 32, kv_heads: 8}
    o: {n: 4096, k: 4096, count: 32, split: k, heads: 32}
    router: {n: 8, k: 4096, count: 32, keeps_16_bits: true}
    experts_gate_up: {n: 28672, k: 4096, count: 32, split: n, routed: true}
    experts_down: {n: 4096, k: 14336, count: 32, split: k, routed: true}
    lm_head: {n: 32000, k: 4096, split: n, keeps_16_bits: true}
recipe:
  name: fp8_block
  x:
    element: e4m3
    block: [1, 128]
    scale: fp32
  w:
    element: e4m3
    block: [128, 128]
    scale: fp32
  dy:
    element: e4m3
    block: [1, 128]
    scale: fp32
  max_rel_l2: 0.01
provider:
  gemmexp: {_target_: gemmexp.providers.own.Gemmexp}
  reference: {_target_: gemmexp.providers.own.Reference}
  torch: {_target_: gemmexp.providers.pytorch.Torch}
timing: {name: cold, cache: cold, max_samples: 10}

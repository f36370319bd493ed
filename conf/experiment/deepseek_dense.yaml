# @package _global_
# Block-FP8 dense GEMMs from decode to prefill, on the shapes of SGLang's benchmark.
defaults:
  - override /model: sglang_benchmark_shapes
  - override /recipe: fp8_block
  - override /provider: [gemmexp, deepgemm, flashinfer, torch, humming, vllm, sgl_kernel, sglang_triton, reference]

op: gemm
m: [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
cpu_only: [reference]

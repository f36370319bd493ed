# Qwen3-235B-A22B.
name: qwen3_235b_a22b
experts: 128
top_k: 8
layers:
  qkv: {n: 9216, k: 4096, count: 94, split: n, heads: 64, kv_heads: 4}
  o: {n: 4096, k: 8192, count: 94, split: k, heads: 64}
  router: {n: 128, k: 4096, count: 94, keeps_16_bits: true}
  experts_gate_up: {n: 3072, k: 4096, count: 94, split: n, routed: true}
  experts_down: {n: 4096, k: 1536, count: 94, split: k, routed: true}
  lm_head: {n: 151936, k: 4096, split: n, keeps_16_bits: true}

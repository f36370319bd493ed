# Mixtral-8x7B.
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

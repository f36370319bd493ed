# Qwen3-30B-A3B.
name: qwen3_30b_a3b
experts: 128
top_k: 8
layers:
  qkv: {n: 5120, k: 2048, count: 48, split: n, heads: 32, kv_heads: 4}
  o: {n: 2048, k: 4096, count: 48, split: k, heads: 32}
  router: {n: 128, k: 2048, count: 48, keeps_16_bits: true}
  experts_gate_up: {n: 1536, k: 2048, count: 48, split: n, routed: true}
  experts_down: {n: 2048, k: 768, count: 48, split: k, routed: true}
  lm_head: {n: 151936, k: 2048, split: n, keeps_16_bits: true}

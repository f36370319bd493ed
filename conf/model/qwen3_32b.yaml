# Qwen3-32B.
name: qwen3_32b
layers:
  qkv: {n: 10240, k: 5120, count: 64, split: n, heads: 64, kv_heads: 8}
  o: {n: 5120, k: 8192, count: 64, split: k, heads: 64}
  gate_up: {n: 51200, k: 5120, count: 64, split: n}
  down: {n: 5120, k: 25600, count: 64, split: k}
  lm_head: {n: 151936, k: 5120, split: n, keeps_16_bits: true}

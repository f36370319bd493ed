# Llama-3-70B.
name: llama3_70b
layers:
  qkv: {n: 10240, k: 8192, count: 80, split: n, heads: 64, kv_heads: 8}
  o: {n: 8192, k: 8192, count: 80, split: k, heads: 64}
  gate_up: {n: 57344, k: 8192, count: 80, split: n}
  down: {n: 8192, k: 28672, count: 80, split: k}
  lm_head: {n: 128256, k: 8192, split: n, keeps_16_bits: true}

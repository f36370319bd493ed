# Llama-2-7B.
name: llama2_7b
layers:
  qkv: {n: 12288, k: 4096, count: 32, split: n, heads: 32, kv_heads: 32}
  o: {n: 4096, k: 4096, count: 32, split: k, heads: 32}
  gate_up: {n: 22016, k: 4096, count: 32, split: n}
  down: {n: 4096, k: 11008, count: 32, split: k}
  lm_head: {n: 32000, k: 4096, split: n, keeps_16_bits: true}

# DeepSeek-V3 and R1, without the multi-token prediction layer.
name: deepseek_v3
experts: 256
top_k: 8
layers:
  qkv_a: {n: 2112, k: 7168, count: 61}
  q_b: {n: 24576, k: 1536, count: 61, split: n, heads: 128}
  kv_b: {n: 32768, k: 512, count: 61, split: n, heads: 128}
  o: {n: 7168, k: 16384, count: 61, split: k, heads: 128}
  gate_up: {n: 36864, k: 7168, count: 3, split: n}
  down: {n: 7168, k: 18432, count: 3, split: k}
  router: {n: 256, k: 7168, count: 58, keeps_16_bits: true}
  experts_gate_up: {n: 4096, k: 7168, count: 58, split: n, routed: true}
  experts_down: {n: 7168, k: 2048, count: 58, split: k, routed: true}
  shared_gate_up: {n: 4096, k: 7168, count: 58, split: n}
  shared_down: {n: 7168, k: 2048, count: 58, split: k}
  lm_head: {n: 129280, k: 7168, split: n, keeps_16_bits: true}

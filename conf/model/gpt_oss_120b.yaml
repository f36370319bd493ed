# gpt-oss-120b, without the padding that some backends give its experts.
name: gpt_oss_120b
experts: 128
top_k: 4
activation: swiglu_clamped
layers:
  qkv: {n: 5120, k: 2880, count: 36, split: n, heads: 64, kv_heads: 8}
  o: {n: 2880, k: 4096, count: 36, split: k, heads: 64}
  router: {n: 128, k: 2880, count: 36, keeps_16_bits: true}
  experts_gate_up: {n: 5760, k: 2880, count: 36, split: n, routed: true}
  experts_down: {n: 2880, k: 2880, count: 36, split: k, routed: true}
  lm_head: {n: 201088, k: 2880, split: n, keeps_16_bits: true}

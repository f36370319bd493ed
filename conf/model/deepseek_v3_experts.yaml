# The up projection of DeepSeek-V3's routed experts, and none of the model's other layers.
name: deepseek_v3_experts
experts: 256
top_k: 8
layers:
  expert_up: {n: 2048, k: 7168, count: 58, split: n}

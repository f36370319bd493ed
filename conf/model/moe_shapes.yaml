# For op=moe: whole layers of routed experts, n wide on a hidden size of k, as one rank holds them.
name: moe_shapes
experts: 128
top_k: 8
layers:
  qwen3_30b_a3b: {n: 768, k: 2048, count: null, split: n}
  qwen3_235b_a22b: {n: 1536, k: 4096, count: null, split: n, ep: 8}
  deepseek_v3: {n: 2048, k: 7168, count: null, split: n, experts: 256, ep: 8}
  deepseek_v3_training: {n: 2048, k: 7168, count: null, split: n, experts: 256, ep: 32}
  mixtral_8x7b: {n: 14336, k: 4096, count: null, split: n, experts: 8, top_k: 2, tp: 2}

# Single projections from two Llama models, as FP8 training benchmarks list them. Not a whole model.
name: llama_fp8_shapes
layers:
  llama2_7b_qkv: {n: 4096, k: 4096, count: null, split: n}
  llama2_7b_up_gate: {n: 11008, k: 4096, count: null, split: n}
  llama2_7b_down: {n: 4096, k: 11008, count: null, split: k}
  llama3_70b_up_gate: {n: 28672, k: 8192, count: null, split: n}

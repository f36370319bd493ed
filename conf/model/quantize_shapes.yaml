# Matrices that FP8 training quantizes: the activations of 2048 tokens, and one weight. Not a model.
name: quantize_shapes
layers:
  astrai_1b_act: {n: 2048, k: 1536, count: null}
  llama2_7b_act: {n: 2048, k: 4096, count: null}
  llama2_7b_down_w: {n: 4096, k: 11008, count: null}
  llama3_70b_act: {n: 2048, k: 8192, count: null}

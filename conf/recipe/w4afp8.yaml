# int4 weights with a scale for each 128, and FP8 activations with one for each token.
name: w4afp8
x: {element: e4m3, block: row}
w: {element: int4, block: [1, 128], scale: bf16}

# FP8 weights with a scale for each output channel, and 16-bit activations.
name: fp8a16
x: {element: bf16}
w: {element: e4m3, block: row}

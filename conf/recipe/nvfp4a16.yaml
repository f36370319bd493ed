# NVFP4 weights and 16-bit activations.
name: nvfp4a16
x: {element: bf16}
w: {element: e2m1, block: [1, 16], scale: e4m3}

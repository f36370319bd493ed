# MXFP4 weights, and FP8 activations with a scale for each token.
name: mxfp4afp8
x: {element: e4m3, block: row}
w: {element: e2m1, block: [1, 32], scale: e8m0}

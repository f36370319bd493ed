# MXFP4 weights, as gpt-oss has them.
name: mxfp4a16
x: {element: bf16}
w: {element: e2m1, block: [1, 32], scale: e8m0}

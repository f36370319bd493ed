# Transformer Engine's NVFP4BlockScaling. Native from Blackwell on.
name: nvfp4
x: {element: e2m1, block: [1, 16], scale: e4m3}
w: {element: e2m1, block: [16, 16], scale: e4m3}
dy: {element: e2m1, block: [1, 16], scale: e4m3}
hadamard: true
stochastic_rounding: true

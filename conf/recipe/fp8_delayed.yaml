# Transformer Engine's DelayedScaling: a tensor's scale comes from the largest values of earlier steps.
name: fp8_delayed
x: {element: e4m3, block: tensor}
w: {element: e4m3, block: tensor}
dy: {element: e5m2, block: tensor}
fast_accumulation: false
amax_history: 1024
margin: 0

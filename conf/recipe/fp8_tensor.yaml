# One scale for each tensor, from its own largest value.
name: fp8_tensor
x: {element: e4m3, block: tensor}
w: {element: e4m3, block: tensor}
dy: {element: e4m3, block: tensor}
fast_accumulation: false

# fp8_tensor with more range and one bit less precision.
name: fp8_tensor_e5m2
x: {element: e5m2, block: tensor}
w: {element: e5m2, block: tensor}
dy: {element: e5m2, block: tensor}
fast_accumulation: false

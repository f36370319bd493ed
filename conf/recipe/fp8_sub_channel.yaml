# fp8_block with power-of-two scales, the default of Transformer Engine's Float8BlockScaling.
name: fp8_sub_channel
x: {element: e4m3, block: [1, 128], scale: pow2}
w: {element: e4m3, block: [128, 128], scale: pow2}
dy: {element: e4m3, block: [1, 128], scale: pow2}

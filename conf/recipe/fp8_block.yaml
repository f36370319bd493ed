# DeepSeek-V3's scheme: fp32 scales for every 128 activations and every 128x128 weights.
name: fp8_block
x: {element: e4m3, block: [1, 128], scale: fp32}
w: {element: e4m3, block: [128, 128], scale: fp32}
dy: {element: e4m3, block: [1, 128], scale: fp32}

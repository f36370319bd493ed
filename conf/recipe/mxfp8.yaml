# A power-of-two scale, rounded up, for every 32 values. Native from Blackwell on.
name: mxfp8
x: {element: e4m3, block: [1, 32], scale: e8m0}
w: {element: e4m3, block: [1, 32], scale: e8m0}
dy: {element: e4m3, block: [1, 32], scale: e8m0}

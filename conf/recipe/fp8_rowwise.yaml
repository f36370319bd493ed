# One scale for each token and each output channel.
name: fp8_rowwise
x: {element: e4m3, block: row}
w: {element: e4m3, block: row}
dy: {element: e4m3, block: row}
fast_accumulation: false

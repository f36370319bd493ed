# int8 weights with a scale for each 128.
name: w8a16
x: {element: bf16}
w: {element: int8, block: [1, 128], scale: bf16}

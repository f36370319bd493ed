# int4 weights with a scale for each 128, as GPTQ checkpoints have them.
name: w4a16
x: {element: bf16}
w: {element: int4, block: [1, 128], scale: bf16}

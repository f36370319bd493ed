# int4 weights with a scale and a zero point for each 128, as AWQ checkpoints have them.
name: w4a16_asym
x: {element: bf16}
w: {element: int4, block: [1, 128], scale: bf16, zero_point: true}

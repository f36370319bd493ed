# int8 activations and int4 weights, with a scale for each row.
name: s8s4
x: {element: int8, block: row}
w: {element: int4, block: row}

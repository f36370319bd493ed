# int8 activations and weights, with a scale for each row.
name: s8s8
x: {element: int8, block: row}
w: {element: int8, block: row}

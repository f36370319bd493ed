# int4 activations and weights, with a scale for each row.
name: s4s4
x: {element: int4, block: row}
w: {element: int4, block: row}

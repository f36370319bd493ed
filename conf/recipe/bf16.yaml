name: bf16
x: {element: bf16}
w: {element: bf16}
dy: {element: bf16}

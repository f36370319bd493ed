name: fp16
x: {element: fp16}
w: {element: fp16}
dy: {element: fp16}

# Each layer of model=hf in the format that its checkpoint stores it in. These are for the layers that it leaves alone.
name: checkpoint
x: {element: bf16}
w: {element: bf16}

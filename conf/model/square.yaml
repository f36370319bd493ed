# One square weight: a first look at a machine, not a real model.
name: square
layers:
  square: {n: 4096, k: 4096, count: null, split: n}

"""Every GEMM goes the same way: `describe` its tensors as a spec, `select` a config, and launch the `plan`."""

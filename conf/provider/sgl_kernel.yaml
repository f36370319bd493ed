sgl_kernel:
  _target_: gemmexp.providers.sgl_kernel.SglKernel

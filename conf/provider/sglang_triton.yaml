sglang_triton:
  _target_: gemmexp.providers.sglang_triton.SglangTriton

triton:
  _target_: gemmexp.providers.own.Triton

torch:
  _target_: gemmexp.providers.pytorch.Torch

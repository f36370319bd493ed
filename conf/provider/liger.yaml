liger:
  _target_: gemmexp.providers.liger.Liger

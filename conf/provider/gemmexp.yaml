gemmexp:
  _target_: gemmexp.providers.own.Gemmexp

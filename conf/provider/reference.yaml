reference:
  _target_: gemmexp.providers.own.Reference

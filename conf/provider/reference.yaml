reference:
  _target_: gemmexp.providers.reference.Reference

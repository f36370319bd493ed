humming:
  _target_: gemmexp.providers.humming.Humming

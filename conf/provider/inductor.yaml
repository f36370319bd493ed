inductor:
  _target_: gemmexp.providers.inductor.Inductor

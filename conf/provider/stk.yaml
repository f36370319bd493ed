stk:
  _target_: gemmexp.providers.stk.Stk

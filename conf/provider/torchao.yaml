torchao:
  _target_: gemmexp.providers.torchao.Torchao

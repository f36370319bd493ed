deepgemm:
  _target_: gemmexp.providers.deepgemm.DeepGemm

flashinfer:
  _target_: gemmexp.providers.flashinfer.FlashInfer

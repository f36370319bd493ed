vllm:
  _target_: gemmexp.providers.vllm.Vllm

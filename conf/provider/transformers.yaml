transformers:
  _target_: gemmexp.providers.hf_experts.Transformers

transformer_engine:
  _target_: gemmexp.providers.transformer_engine.TransformerEngine

gemmexp:
  _target_: gemmexp.providers.own.Gemmexp
  config: null # the fastest known; or an id, or all
  shortlist: null # with config=all, only this many of the best predicted

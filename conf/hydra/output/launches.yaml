# @package hydra
# Hydra's folders. A command renames its own after its run or sweep, and keeps it only if Hydra's settings change.
run:
  dir: ${gemmexp.output:launches}/${now:%Y%m%d-%H%M%S-%f}
sweep:
  dir: ${gemmexp.output:launches}/${now:%Y%m%d-%H%M%S-%f}
  subdir: ${hydra.job.num}

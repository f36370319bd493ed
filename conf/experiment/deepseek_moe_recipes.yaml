# @package _global_
# deepseek_moe in each of four recipes: one file that is a whole sweep.
defaults:
  - deepseek_moe

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      recipe: bf16,fp8_sub_channel,mxfp8,nvfp4

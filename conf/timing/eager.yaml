# What a Python caller sees, launch cost included.
name: eager
timer: wall_clock
launch: eager
cache: warm
warmup_calls: 10
min_sample_s: 0.005

# As triton.testing.do_bench.
name: do_bench
timer: events
launch: eager
cache: dirty
warmup_s: 0.025
samples_per_turn: 256 # the host runs ahead of the GPU, which hides the cost of a launch
min_samples: 1
max_samples: 10000
precision: 0
max_time_s: 0.1

# As triton.testing.do_bench.
name: do_bench
timer: events
launch: eager
cache: dirty
warmup_s: 0.025
min_samples: 1
max_samples: 10000
precision: 0
max_time_s: 0.1

# As torch.utils.benchmark's blocked_autorange over 10 seconds.
name: autorange
timer: wall_clock
launch: eager
cache: warm
min_sample_s: 0.1
min_samples: 1
max_samples: 10000
precision: 0
max_time_s: 10

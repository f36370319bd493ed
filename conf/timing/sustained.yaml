# Training and prefill: back to back at the power limit, on operands that never stay in L2.
name: sustained
timer: events
cache: rotate
warmup_s: 2
min_sample_s: 0.1
max_time_s: 2

# Events and a synchronize around each call, as in MegaBlocks' benchmarks, which report mean_us and std_us.
name: per_call_events
timer: events
launch: eager
cache: warm
warmup_calls: 10
min_samples: 100
max_samples: 100

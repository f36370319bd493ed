# Events around loops of 100 calls, as in AstrAI's benchmarks, which report median_us and p90_us.
name: event_loop
timer: events
launch: eager
cache: warm
warmup_calls: 10
calls_per_sample: 100
min_samples: 10
max_samples: 10

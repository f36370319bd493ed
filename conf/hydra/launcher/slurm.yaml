# Each job on one GPU of a Slurm cluster: hydra/launcher=slurm hydra.launcher.partition=NAME
defaults: [submitit_slurm]
device: cuda # so that a job with no GPU fails, where auto would measure the CPU
gpus_per_node: 1
cpus_per_task: 8
mem_gb: 64
timeout_min: 240
max_num_timeout: 10 # a job that runs out of time is requeued, and resumes
stderr_to_stdout: true

# One CPU stage on each node of the Ray cluster that this machine belongs to.
cluster: auto
device: cpu
stages: 2
threads: 2
microbatches: 8
placement: spread
timeout: 600 # seconds, which leaves an autoscaler time to start the second node

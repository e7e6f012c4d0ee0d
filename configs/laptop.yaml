# Two CPU workers on a private Ray cluster that listens on loopback only.
cluster: local
device: cpu
stages: 2
microbatches: 8

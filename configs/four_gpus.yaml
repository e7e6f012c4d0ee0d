# One stage on each GPU of one node.
device: gpu
stages: 4
microbatches: 16
precision: bfloat16
placement: pack

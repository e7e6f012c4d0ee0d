# For Ray's cluster launcher: `ray up configs/ray_cluster.yaml`. Fill in your two machines.
# To send a job, run `ray dashboard configs/ray_cluster.yaml`, and beside it `distrt submit SCRIPT`.
cluster_name: distrt
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: ubuntu
min_workers: 1
max_workers: 1
# Nodes need distrt's dependencies, but not distrt: a driver or a job brings its own code.
setup_commands:
  - pip install "ray[default]==2.61.*" cloudpickle ml-dtypes numba numpy scipy threadpoolctl
# A job's driver runs on the head, and needs the rest of them. Add your model's framework.
head_setup_commands:
  - pip install cachetools click fsspec platformdirs protobuf psutil ruamel.yaml safetensors tqdm
# There are no start commands. Ray's own end the old Ray first, so `ray up` can be run again.

# For Ray's cluster launcher: `ray up configs/ray_cluster.yaml`. Fill in your two machines.
cluster_name: distrt
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: ubuntu
min_workers: 1
max_workers: 1
# Nodes need distrt's dependencies, but not distrt: the driver ships its own code.
setup_commands:
  - pip install "ray[default]" cloudpickle ml-dtypes numba numpy scipy threadpoolctl
head_start_ray_commands:
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379

"""Have the workers of one process planned for as if other links joined them."""

from distrt.driver.cluster.inprocess import InProcessCluster
from distrt.scheduler.network import Network, Route

TCP = Route("tcp", sends_in_background=True)
NCCL = Route("NCCL", rendezvous=True)


def pretend(monkeypatch, network):
    def start(cluster, *arguments, real=InProcessCluster._start):
        real(cluster, *arguments)
        cluster.network = Network.uniform(network) if isinstance(network, Route) else network

    monkeypatch.setattr(InProcessCluster, "_start", start)

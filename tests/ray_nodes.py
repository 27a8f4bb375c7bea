"""Two Ray nodes on loopback. They and their clients run in other processes, so Ray is never loaded into pytest's."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # no URL. Else the head reports to its makers that statistics are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only. Else Ray finds its address by a route to 8.8.8.8
    "RAY_AUTH_MODE": "token",
    "RAY_health_check_period_ms": "1000",  # a lost node is noticed sooner
    "PYTHONPATH": str(ROOT),
}
# A node that finds a TPU, or /dev/vfio, asks Google's metadata server about it.
NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}


class Nodes:
    def __init__(self, host, environment):
        self._host, self.environment, self.address = host, environment, host.stdout.readline().strip()
        assert self.address

    def lose_the_second(self):
        print(file=self._host.stdin, flush=True)
        assert self._host.stdout.readline()


@contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # a socket's path must be short
        # Without this file the head asks three clouds' metadata servers where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", __name__], env=environment, cwd=home, **pipes) as host:
            yield Nodes(host, environment)


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False, "no_monitor": True})
    second = cluster.add_node(**NODE)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
        print("lost", flush=True)
    cluster.shutdown()

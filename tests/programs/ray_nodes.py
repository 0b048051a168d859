"""A Ray cluster of two nodes. It prints its address. A line of input kills the second node."""

import sys
from unittest.mock import patch

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    # The API server is the part of Ray that asks the clouds' metadata services where it runs.
    with patch("ray._private.node.Node.start_api_server"):
        cluster = Cluster()
        cluster.add_node(include_dashboard=False, _system_config=impatient, **node)
        second = cluster.add_node(**node)
    try:
        print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()

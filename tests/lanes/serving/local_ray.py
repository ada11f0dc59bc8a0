"""A Ray of the tests' own, which looks nothing up.

`local_ray.py replicas HOME WEIGHTS` runs two replicas, prints the URL, and kills each replica that stdin names.
`local_ray.py node HOME ADDRESS HEAD` adds a node to the cluster whose head is at HEAD, until stdin ends.
"""

import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

RESOURCES = {
    "num_gpus": 0,
    "resources": {"TPU": 0},  # a TPU would be looked up on a metadata server
    "object_store_memory": 80 << 20,
}


def keep_to_loopback(home):
    """Ray reads these when it is imported, and its processes inherit them."""
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too; else it finds its address by a route to a public one
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",
        RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S="60",
        HOME=str(home),
    )
    # Without this file, Ray asks three clouds' metadata servers where it is, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


@contextmanager
def head(home, address="127.0.0.1", num_cpus=2, **options):
    """Gives the URL that Serve listens at, and the address by which other nodes join."""
    keep_to_loopback(Path(home))
    import ray
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"include_dashboard": False, "log_to_driver": False}
    ray.init("local", num_cpus=num_cpus, _node_ip_address=address, _temp_dir=home, **RESOURCES, **quiet, **options)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        yield f"http://127.0.0.1:{port}", ray.get_runtime_context().gcs_address
    finally:
        ray.shutdown()


def replicas(home, weights):
    with head(home) as (url, _):
        import ray
        from ray import serve

        from lanec.lanes.serving.cluster import build

        serve.run(build({"weights": weights, "replicas": "2", "api_key": "123", "max_body": "20000"}))
        print(f"ready {url}", flush=True)
        for line in sys.stdin:
            ray.kill(ray.get_actor(f"SERVE_REPLICA::default#Replica#{line.strip()}", namespace="serve"))


def node(home, address, head_address):
    """`ray start` would refuse to join while Ray is kept from looking for its own address."""
    keep_to_loopback(Path(home))
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    place = {"node_ip_address": address, "gcs_address": head_address, "min_worker_port": 0, "max_worker_port": 0}
    Node(RayParams(num_cpus=1, **place, **RESOURCES), head=False)  # its processes end with this one
    sys.stdin.read()


if __name__ == "__main__":
    {"replicas": replicas, "node": node}[sys.argv[1]](*sys.argv[2:])

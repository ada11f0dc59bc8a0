"""Runs two replicas on a Ray of their own, prints the URL, and kills each replica that stdin names."""

import os
import socket
import sys
from pathlib import Path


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


def main(home, weights):
    keep_to_loopback(Path(home))
    import ray
    from ray import serve

    from lanec.lanes.serving.cluster import build

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # a TPU would be looked up on a metadata server
        object_store_memory=80 << 20,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=home,
    )
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build({"weights": weights, "replicas": "2", "api_key": "123", "max_body": "20000"}))
        print(f"ready http://127.0.0.1:{port}", flush=True)
        for line in sys.stdin:
            ray.kill(ray.get_actor(f"SERVE_REPLICA::default#Replica#{line.strip()}", namespace="serve"))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

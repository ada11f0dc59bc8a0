"""Cuts one of two Ray nodes off under load. It runs in a network namespace that has no route out, and makes another.

`two_nodes.py HOME WEIGHTS brief` restores the link before Ray calls the node dead. With `dead`, the node starts anew.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import local_ray

from bench import soak
from bench.soak import OTHERS
from bench.tiny_chat import CONTEXT
from bench.turns import APIS, body_for

NEAR, FAR = "192.0.2.1", "192.0.2.2"  # addresses for documentation, which only the two namespaces' link carries
REPLICA, PAGE = "x-lanec-replica", "http://localhost:5173"
PATIENCE = 120  # seconds; a request that takes longer has hung
START = time.monotonic()


def say(text):
    print(f"{time.monotonic() - START:5.1f} s: {text}", flush=True)


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"this did not happen: {what}"
        time.sleep(0.25)
    say(what)
    return result


class FarSide:
    """A second network namespace, with a link to this one."""

    def __init__(self):
        assert not subprocess.check_output(["ip", "route"]), "this must run in a network namespace of its own"
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        place = f"/proc/{self._holder.pid}/ns/net"
        wait_until("there are two namespaces", lambda: os.readlink(place) != os.readlink("/proc/self/ns/net"))
        self.enter = ["nsenter", f"--net={place}"]
        self._ip([], f"link add name near type veth peer name far netns {self._holder.pid}")
        for enter, link, address in (([], "near", NEAR), (self.enter, "far", FAR)):
            self._ip(enter, f"address add {address}/30 dev {link}", f"link set {link} up", "link set lo up")

    def link(self, state):
        """The near side keeps its route, so its packets are lost without a word."""
        self._ip(self.enter, f"link set far {state}")
        say(f"the link is {state}")

    def _ip(self, enter, *commands):
        subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Client:
    def __init__(self, url):
        self._address = url.removeprefix("http://")

    def open(self, path, body, session="any", **headers):
        connection = HTTPConnection(self._address, timeout=PATIENCE)
        connection.request("POST", path, json.dumps(body), {"x-session-id": session, **headers})
        return connection.getresponse()

    def replica_of(self, session, path="/tokenize", **body):
        with closing(self.open(path, body or {"content": "a"}, session)) as response:
            text = response.read()
        assert response.status == 200, (path, response.status, text)
        return response.headers[REPLICA]

    def load(self, number, stop):
        """Short requests through every API, all of which must be answered. Counts them by replica."""
        answered = Counter()
        while not stop.wait(0.2):
            for path in APIS:
                answered[self.replica_of(f"{number} {answered.total()}", path, **body_for(path, "a", 2))] += 1
        return answered


def main(home, weights, outage):
    far = FarSide()
    quickly = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000, "health_check_failure_threshold": 3}
    with local_ray.head(home, NEAR, 1, _system_config=quickly if outage == "dead" else {}) as (url, gcs):
        import ray
        from ray import serve

        from lanec.lanes.serving.cluster import build

        def start_node():
            command = [*far.enter, sys.executable, local_ray.__file__, "node", home, FAR, gcs]
            return subprocess.Popen(command, stdin=subprocess.PIPE)

        def replicas_at(address):
            details = ray.get(serve.context._get_global_client()._controller.get_serve_instance_details.remote())
            replicas = details["applications"]["default"]["deployments"]["Replica"]["replicas"]
            return {one["replica_id"] for one in replicas if one["state"] == "RUNNING" and one["node_ip"] == address}

        models = {"weights": [weights, *map(str, OTHERS.values())], "name": ["chat", *OTHERS]}
        node, client = start_node(), Client(url)
        serve.run(build({**models, "replicas": 2, "target": "numpy", "cors": True}))
        (survivor,), (victim,) = replicas_at(NEAR), replicas_at(FAR)
        for model in ("chat", *OTHERS):
            soak.Client(url.removeprefix("http://"), 0, [], {}).ask_model(model)
        with closing(client.open("/tokenize", {"content": "a"}, origin=PAGE)) as response:
            assert response.headers["access-control-allow-origin"] == PAGE
        say("both nodes serve")

        session = next(f"s{n}" for n in range(64) if client.replica_of(f"s{n}") == victim)
        long = {"ignore_eos": True, "stream": True}
        with ThreadPoolExecutor(8) as pool:
            stop = threading.Event()
            try:
                loads = [pool.submit(client.load, number, stop) for number in range(3)]
                streams = {path: client.open(path, body_for(path, "a", CONTEXT) | long, session) for path in APIS}
                assert {stream.headers[REPLICA] for stream in streams.values()} == {victim}
                far.link("down")
                moved = pool.submit(client.replica_of, session)
                for path, stream in streams.items():
                    assert b"cannot be reached" in stream.read().split(b"\n\n")[-2], path
                say("its streams have ended with an error")
                assert moved.result() == survivor
                say("its other request has been answered")
                wait_until("it gets no more requests", lambda: not replicas_at(FAR))
                assert {client.replica_of(f"s{n}") for n in range(8)} == {survivor}

                if outage == "dead":
                    wait_until("Ray calls it dead", lambda: sum(one["Alive"] for one in ray.nodes()) == 1)
                    node.communicate()
                far.link("up")
                if outage == "dead":
                    node = start_node()
                returned = wait_until("it has a replica again", lambda: replicas_at(FAR))
                wait_until("it answers again", lambda: client.replica_of(os.urandom(8).hex()) in returned)
            finally:
                stop.set()
            answered = sum((load.result() for load in loads), Counter())
        assert answered[survivor]
        say(f"{answered.total()} other requests were answered, and none failed")


if __name__ == "__main__":
    main(*sys.argv[1:])

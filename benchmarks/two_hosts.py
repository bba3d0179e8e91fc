"""A pipeline on two hosts with a slow link between them: placed, against rank order.

The hosts are network namespaces, which takes root and iproute2. The ranks alternate between them.
"""

import contextlib
import os
import subprocess
import sys
from functools import partial

from harness import HERE, Job, compare, take_turns

RATE, ROTATIONS, SIZE = "200mbit", 7, 4
OWNER = os.environ.setdefault("TWO_HOSTS_OWNER", str(os.getpid()))
HOSTS = [f"oarlock-{OWNER}-{number}" for number in range(2)]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]


def run(command):
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def network():
    with contextlib.ExitStack() as undo:
        for host in HOSTS:
            run(f"ip netns add {host}")
            undo.callback(run, f"ip netns delete {host}")
        run(f"ip -n {HOSTS[0]} link add wire type veth peer name wire netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            run(f"ip -n {host} address add {address}/24 dev wire")
            for interface in ("lo", "wire"):
                run(f"ip -n {host} link set {interface} up")
            run(f"tc -n {host} qdisc add dev wire root tbf rate {RATE} burst 256kb latency 200ms")
        yield


def start_ranks(harness):
    job = {"WORLD_SIZE": str(SIZE), "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    job |= {"GLOO_SOCKET_IFNAME": "wire", "LOCAL_WORLD_SIZE": str(SIZE // 2)}
    script = [sys.executable, HERE / "two_hosts_torch.py", harness]
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", HOSTS[rank % 2], *script],
            env=os.environ | job | {"RANK": str(rank), "LOCAL_RANK": str(rank // 2)},
        )
        for rank in range(SIZE)
    ]
    sys.exit(max(each.wait() for each in ranks))


def results():
    if os.geteuid() != 0:
        print("Skipped: network namespaces take root.")
        return
    with network(), Job([sys.executable, __file__], SIZE, {}) as job:
        turns = {name: partial(job.time, 2, name) for name in ("placed", "rank order")}
        times = take_turns(turns, ROTATIONS)
    yield compare("2 stages of 2 replicas", times["placed"], "rank order", [times["rank order"]], 1)


if __name__ == "__main__":
    start_ranks(sys.argv[-1])

"""Run in a new user and network namespace: starts two torchrun nodes, each in a network namespace of its own.

The only way between them is a virtual cable, whose two ends this makes.
"""

import subprocess
import sys

from pyroute2 import IPRoute

ADDRESSES = "10.77.0.1", "10.77.0.2"


def start_node(node, script):
    with IPRoute() as network:
        (end,) = network.link_lookup(ifname="cable" + str(node))
        network.addr("add", index=end, address=ADDRESSES[node], prefixlen=24)
        for link in (end, *network.link_lookup(ifname="lo")):
            network.link("set", index=link, state="up")
    launch = ["env", f"GLOO_SOCKET_IFNAME=cable{node}", sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    return subprocess.Popen([*launch, f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}", script])


def main(script, is_second=False):
    if is_second:
        print(flush=True)
        input()
        return start_node(1, script).wait()
    command = ["unshare", "--net", sys.executable, __file__, script, "second"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as second:
        second.stdout.readline()
        with IPRoute() as network:
            network.link("add", ifname="cable0", kind="veth", peer={"ifname": "cable1", "net_ns_pid": second.pid})
        first = start_node(0, script)
        second.communicate("\n")
        return first.wait() or second.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

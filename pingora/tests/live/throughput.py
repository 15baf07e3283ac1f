"""Requests a second through ketama-proxy, beside nginx and a Pingora proxy with one upstream. Needs wrk."""

import re
import resource
import statistics
import subprocess

from servers import BINARIES, FleetFile, Nginx, Proxy, Sandbox, Server, free_addr

PATHS = 'request = function() return wrk.format("GET", "/static/" .. math.random(1000000) .. ".jpg") end'
QUIET = "access_log off; keepalive_requests 1000000;"
ROUNDS = 5


def rate(server, script):
    command = ["wrk", "-t1", "-c32", "-d3s", "-s", script, f"http://{server.addr}"]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.search(r"Requests/sec:\s+(\S+)", report)[1])


def nginx(sandbox, addrs):
    front, servers = free_addr(), "".join(f"server {addr};" for addr in addrs)
    config = f"""{QUIET} upstream nodes {{ hash $host$request_uri consistent; {servers} keepalive 8192; }}
        proxy_http_version 1.1; proxy_set_header Connection "";
        server {{ listen {front}; location / {{ proxy_pass http://nodes; }} }}"""
    return Nginx(sandbox, f"nginx-{len(addrs)}", front, config, connections=10_000)


def ours(sandbox, addrs):
    fleet = FleetFile(sandbox, f"fleet-{len(addrs)}")
    nodes = "".join(f'[[nodes]]\naddr = "{addr}"\nweight = 625\n' for addr in addrs)
    fleet.publish('ring = { kind = "v3", point_multiple = 16 }\n' + nodes)
    return Proxy(sandbox, f"proxy-{len(addrs)}", fleet)


def fixed(sandbox, addr):
    server = Server(sandbox, "fixed", free_addr())
    server.command = [BINARIES / "examples/fixed", server.addr, addr]
    server.start()
    return server


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
with Sandbox() as sandbox:
    script = sandbox.folder / "paths.lua"
    script.write_text(PATHS)
    port = free_addr().split(":")[1]
    addrs = [f"127.1.{number // 128}.{number % 128 + 1}:{port}" for number in range(2048)]
    listeners = "".join(f"listen {addr};" for addr in addrs)
    Nginx(sandbox, "nodes", addrs[-1], f"{QUIET} server {{ {listeners} return 200 ok; }}", connections=19_000)

    servers = {"Pingora, one fixed upstream": fixed(sandbox, addrs[0])}
    for count in [8, 2048]:
        servers[f"ketama-proxy, {count} nodes"] = ours(sandbox, addrs[:count])
        servers[f"nginx, {count} nodes"] = nginx(sandbox, addrs[:count])
    # They take turns, so that a slow spell of the machine hits all alike.
    rounds = [[rate(server, script) for server in servers.values()] for _ in range(ROUNDS)]
    for name, rates in zip(servers, zip(*rounds, strict=False), strict=False):
        print(f"{name:32}{statistics.median(rates):8.0f} requests a second ({min(rates):.0f} to {max(rates):.0f})")

"""Purges a second through ketama-proxy, with its log on disk. Needs wrk."""

import re
import subprocess

from servers import Cache, FleetFile, Nginx, Origin, Proxy, Sandbox, free_addr

PURGES = 'request = function() return wrk.format("PURGE", "/static/" .. math.random(100000000) .. ".jpg") end'


def measure_rate(sandbox: Sandbox, name: str, addrs: list[str], client_count: int) -> float:
    fleet = FleetFile(sandbox, name)
    fleet.publish("".join(f'[[nodes]]\naddr = "{addr}"\n' for addr in addrs))
    proxy = Proxy(sandbox, name, fleet)
    script = sandbox.folder / "purges.lua"
    script.write_text(PURGES)
    command = ["wrk", "-t1", f"-c{client_count}", "-d20s", "--timeout=20s", "-s", script, f"http://{proxy.admin}"]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    proxy.kill()
    return float(re.findall(r"Requests/sec:\s+(\S+)", report)[0])


with Sandbox() as sandbox:
    port = free_addr().split(":")[1]
    stub_addrs = [f"127.1.{number // 128}.{number % 128 + 1}:{port}" for number in range(500)]
    listeners = "".join(f"listen {addr};" for addr in stub_addrs)
    stub_config = f"access_log off; keepalive_requests 1000000; server {{ {listeners} return 204; }}"
    Nginx(sandbox, "stubs", stub_addrs[0], stub_config, connections=10_000)
    cache = Cache(sandbox, "cache", free_addr(), Origin(sandbox), [])
    fleets = {"1 cache": [cache.addr], "6 stubs": stub_addrs[:6], "500 stubs": stub_addrs}
    for label, addrs in fleets.items():
        for client_count in [16, 200]:
            rate = measure_rate(sandbox, f"proxy-{len(addrs)}-{client_count}", addrs, client_count)
            print(f"| {label}, {client_count} clients | {rate:,.0f} |")

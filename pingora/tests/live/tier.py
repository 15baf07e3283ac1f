"""A cache tier made of those servers, and traffic for it."""

import contextlib
import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import HOST, Cache, FleetFile, Origin, Proxy, free_addr, ketama, owners, request, wait_until

CACHES = 6
EU_CACHES = 3
MAX_LOAD_SECONDS = 600


class Tier:
    """An origin, six caches of which three may serve /eu/, a spare cache, and two proxies."""

    def __init__(self, sandbox, source=FleetFile, origin=None, settings=""):
        self.folder, self.versions = sandbox.folder, itertools.count()
        self.origin = origin or Origin(sandbox)
        addrs = [free_addr() for _ in range(CACHES + 1)]
        self.caches = [Cache(sandbox, f"cache-{n}", addr, self.origin, addrs) for n, addr in enumerate(addrs)]
        self.source, self.proxies = source(sandbox), []
        self.publish(self.fleet())
        self.proxies = [Proxy(sandbox, f"proxy-{n}", self.source, settings) for n in range(2)]
        self.wait_for(self.fleet())

    def fleet(self, percent=None, committed=False, count=CACHES, drained=()):
        v2 = '{ kind = "v2", point_multiple = 16 }'
        head = f"ring = {v2}\n" if committed else ""
        if percent is not None:
            head += f'migration = {{ to = {v2}, percent = {percent}, sites = ["ams"] }}\n'
        return head + "".join(
            f'[[nodes]]\nname = "{cache.name}"\naddr = "{cache.addr}"\nweight = 625\n'
            + ('capabilities = ["eu"]\n' if number < EU_CACHES else "")
            + ("drained = true\n" if number in drained else "")
            for number, cache in enumerate(self.caches[:count])
        )

    def file_of(self, document):
        path = self.folder / f"version-{next(self.versions)}.toml"
        path.write_text(document)
        return path

    def publish(self, document):
        self.source.publish(document)
        self.wait_for(document)

    def wait_for(self, document):
        """Both proxies must come to show the fingerprint that the tool gives."""
        fingerprint = ketama("inspect", self.file_of(document))[0]["fingerprint"]
        wait_until(lambda: all(proxy.serves(fingerprint) for proxy in self.proxies), f"fingerprint {fingerprint}")

    def fetches(self):
        return len(self.origin.seen())

    def sweep(self, paths):
        """Asks for every path once, half through each proxy."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: fetch_all(self.proxies[n % 2], paths[n::4]), range(4)))

    @contextlib.contextmanager
    def steady_load(self, paths):
        """Random requests through each proxy, any failure of which is raised at the end."""
        done, deadline = threading.Event(), time.monotonic() + MAX_LOAD_SECONDS

        def traffic(seed):
            draw = random.Random(seed)
            while not done.wait(0.001) and time.monotonic() < deadline:
                yield draw.choice(paths)

        with ThreadPoolExecutor(2) as pool:
            loads = [pool.submit(fetch_all, proxy, traffic(seed)) for seed, proxy in enumerate(self.proxies)]
            try:
                yield
            finally:
                done.set()
            assert all(load.result() > 0 for load in loads), "the load never ran"

    def check_eligibility(self):
        """From the caches' own logs, so that it covers fills from peers too."""
        served = [sum(target.startswith("/eu/") for _, target, _ in cache.seen()) for cache in self.caches]
        assert all(served[:EU_CACHES]) and not any(served[EU_CACHES:]), f"/eu/ requests by cache: {served}"

    def moved(self, urls):
        """Each path that the whole migration moves, with its old and its new cache."""
        caches = {cache.name: cache for cache in self.caches}
        old, new = (owners(self.file_of(self.fleet(percent)), urls) for percent in (0, 100))
        return [(path, caches[a], caches[b]) for path, a, b in zip(urls, old, new, strict=False) if a != b]

    def purge(self, path):
        return request(self.proxies[0].admin, path, "PURGE")[:2]

    def set_peer_fill(self, is_on):
        """The proxies always name the previous owner; a cache that knows no peers ignores it."""
        for cache in self.caches:
            cache.kill()
            known = self.caches if is_on else []
            (cache.folder / "conf.d/peers.map").write_text("".join(f"{peer.addr} {peer.addr};\n" for peer in known))
            cache.start()


def paths(prefix, count):
    """A quarter of them need the capability "eu"."""
    return [f"{'/eu' if number % 4 == 0 else ''}/{prefix}/{number}.jpg" for number in range(count)]


def fetch_all(proxy, paths):
    count = 0
    with contextlib.closing(http.client.HTTPConnection(proxy.addr, timeout=30)) as connection:
        for path in paths:
            count += 1
            connection.request("GET", path, headers={"Host": HOST})
            response = connection.getresponse()
            answer = (response.status, response.read().decode())
            assert answer == (200, HOST + path), f"{path}: {answer}"
    return count


def wait_for_metric(tier, name, value):
    wait_until(lambda: all(proxy.metrics()[name] == value for proxy in tier.proxies), f"{name} = {value}")

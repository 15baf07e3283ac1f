"""Nodes and origins that misbehave, under the default policy."""

import contextlib
import http.client
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import (
    HOST,
    CutShort,
    FleetFile,
    LiveTest,
    Mock,
    Proxy,
    free_addr,
    owners,
    proxy_to,
    proxy_to_mocks,
    reply,
    request,
    wait_until,
)
from tier import Tier, paths

URLS = [f"/{number}" for number in range(600)]


def status(addr, path, timeout=30):
    """None if the response breaks off, or the client gives up."""
    connection = http.client.HTTPConnection(addr, timeout=timeout)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", path, headers={"Host": HOST})
        response = connection.getresponse()
        response.read()
        return response.status


class Health(LiveTest):
    def assert_sick_node_is_ejected(self, fault, settings=""):
        """One node of five answers with fault(n) to its nth request. Its keys get five requests a second."""
        seen = []

        def answer(asked):
            if asked.node != proxy.nodes[0]:
                return reply()
            seen.append(asked.path)
            return fault(len(seen))

        proxy = proxy_to_mocks(self.sandbox, answer, settings, count=5)
        own = [path for path, owner in zip(URLS, owners(proxy.fleet.path, URLS), strict=False) if owner == proxy.nodes[0]]
        with ThreadPoolExecutor(15) as pool:
            for path in own[:50]:
                pool.submit(status, proxy.addr, path, timeout=2)
                time.sleep(0.2)
                if proxy.total("ketama_ejections_total"):
                    break
        ejected = [name for name in proxy.metrics() if name.startswith("ketama_ejections_total")]
        self.assertEqual(ejected, [f'ketama_ejections_total{{node="{proxy.nodes[0]}"}}'])

    def test_a_node_that_hangs_while_its_clients_give_up(self):
        self.assert_sick_node_is_ejected(lambda _: time.sleep(15), 'unresponsive_timeout = "2s"')

    def test_a_node_that_answers_500(self):
        self.assert_sick_node_is_ejected(lambda _: reply("sick", 500))

    def test_a_node_that_fails_four_requests_in_five(self):
        self.assert_sick_node_is_ejected(lambda number: reply("", 500 if number % 5 else 200))

    def test_a_node_that_cuts_its_bodies_short(self):
        self.assert_sick_node_is_ejected(lambda _: CutShort(reply()[:-1]))

    def test_bad_urls_and_a_broken_origin_eject_nobody(self):
        faults = {"cut": CutShort(reply("x" * 100_000)[:50_000]), "dropped": None, "error": reply("oops", 500)}
        fetches = []

        def answer(asked):
            fetches.append(asked.path)
            return faults.get(asked.path.split("/")[-2], reply(HOST + asked.path))

        tier, warm = Tier(self.sandbox, origin=Mock(self.sandbox, answer)), paths("warm", 200)
        tier.sweep(warm)
        for fault, expected in [("cut", None), ("dropped", 502), ("error", 500)]:
            with ThreadPoolExecutor(4) as pool:
                self.assertEqual(set(pool.map(lambda url: status(tier.proxies[0].addr, url), paths(fault, 100))), {expected})
            tier.sweep(warm)
        self.assertEqual(tier.proxies[0].total("ketama_ejections_total"), 0)
        self.assertEqual(sum("/error/" in path for path in fetches), 100)

    def test_urls_that_every_node_drops_keep_nobody_out(self):
        proxy = proxy_to_mocks(self.sandbox, lambda asked: None if "bad" in asked.path else reply(), count=6)

        def all_in_after_a_burst():
            self.assertEqual({status(proxy.addr, f"/bad{path}") for path in URLS[:60]}, {502})
            return proxy.total("ketama_node_up") == 6

        # One that chance gives the first failures may be out until its trial, which fails no worse than its peers.
        wait_until(all_in_after_a_burst, "the trial", seconds=3)
        self.assertEqual({status(proxy.addr, path) for path in URLS[:60]}, {200})
        self.assertLess(proxy.total("ketama_ejections_total"), 4)

    def test_a_quiet_event_stream_is_not_held_against_its_node(self):
        def answer(asked):
            asked.wfile.write(reply("never sent")[:-10])
            time.sleep(1)

        proxy = proxy_to_mocks(self.sandbox, answer, 'fail_fast = true\ntimeouts = { node = "200ms" }')
        self.assertEqual({status(proxy.addr, "/events") for _ in range(8)}, {None})
        self.assertEqual(proxy.total("ketama_ejections_total"), 0)

    def test_requests_are_served_as_soon_as_a_whole_tier_is_back(self):
        tier = Tier(self.sandbox)
        addr = tier.proxies[0].addr
        for cache in tier.caches:
            cache.kill()
            for path in URLS[:60]:
                status(addr, path)
        tier.caches[0].start()
        self.assertEqual({status(addr, path) for path in URLS[:60]}, {200})

    def test_one_live_node_among_forty_dead(self):
        proxy = proxy_to(self.sandbox, [free_addr() for _ in range(40)] + [Mock(self.sandbox, lambda _: reply()).addr])
        self.assertEqual({status(proxy.addr, path) for path in URLS[:100]}, {200})

    def test_nodes_that_refuse_connections_are_all_ejected(self):
        proxy = proxy_to(self.sandbox, [free_addr() for _ in range(6)])
        self.assertEqual({status(proxy.addr, path) for path in URLS[:20]}, {502})
        self.assertEqual(proxy.total("ketama_node_up"), 0)

    def test_clients_that_stall_their_uploads_eject_no_node(self):
        proxy = proxy_to_mocks(self.sandbox, lambda _: time.sleep(1), 'fail_fast = true\ntimeouts = { node = "200ms", client = "300ms" }', count=1)
        for path in URLS[:8]:
            with contextlib.closing(http.client.HTTPConnection(proxy.addr, timeout=30)) as client:
                client.request("POST", path, b"half", {"Host": HOST, "Content-Length": "8"})
                self.assertGreaterEqual(client.getresponse().status, 400)
        self.assertEqual(proxy.total("ketama_ejections_total"), 0)

    def test_the_local_tier_serves_until_it_dies_and_candidates_share_a_hot_url(self):
        all_open = threading.Barrier(2, timeout=10)

        def answer(asked):
            if asked.path == "/hot":
                all_open.wait()
            return reply(asked.node)

        local, remote = ([Mock(self.sandbox, answer).addr for _ in range(3)] for _ in range(2))
        fleet = FleetFile(self.sandbox)

        def publish(addrs):
            zones = [(addr, "ams") for addr in addrs] + [(addr, "lhr") for addr in remote]
            fleet.publish("".join(f'[[nodes]]\nname = "{n}"\naddr = "{addr}"\ncapabilities = ["{zone}"]\n' for n, (addr, zone) in enumerate(zones)))

        publish(local)
        proxy = Proxy(self.sandbox, "proxy", fleet, 'tiers = [["ams"], []]\ncandidate_count = 2')
        self.assertEqual({request(proxy.addr, path)[1] for path in URLS[:60]}, set(local))
        with ThreadPoolExecutor(2) as pool:
            self.assertEqual(len({body for _, body in pool.map(lambda _: request(proxy.addr, "/hot")[:2], range(2))} & set(local)), 2)
        publish([free_addr() for _ in local])
        wait_until(lambda: {request(proxy.addr, path)[1] for path in URLS[:60]} == set(remote), "the remote tier")
        self.assertEqual(proxy.total("ketama_node_ejected"), 3)

    def test_under_a_load_bound_even_keys_stay_with_their_owners(self):
        all_open = threading.Barrier(30, timeout=20)

        def answer(asked):
            all_open.wait()
            return reply(asked.node)

        proxy = proxy_to_mocks(self.sandbox, answer, "load_factor = 1.25", count=40)
        with ThreadPoolExecutor(30) as pool:
            served = list(pool.map(lambda path: request(proxy.addr, path)[1], URLS))
        self.assertLessEqual(sum(a != b for a, b in zip(served, owners(proxy.fleet.path, URLS), strict=False)), 6)

    def test_only_what_is_safe_is_sent_twice(self):
        received = []
        proxy = proxy_to_mocks(self.sandbox, lambda asked: received.append(asked.command))
        statuses = [request(proxy.addr, "/a", "POST", body="x")[0], request(proxy.addr, "/a")[0]]
        self.assertEqual((statuses, received), ([502, 502], ["POST", "GET", "GET"]))

    def test_a_node_that_hangs_up_on_pooled_connections_is_tried_twice_and_then_passed(self):
        received, all_connected = [], threading.Barrier(6, timeout=10)

        def answer(asked):
            received.append(asked.node)
            if len(received) <= 6:
                all_connected.wait()
            elif asked.node == received[0]:
                return None
            return reply()

        proxy = proxy_to_mocks(self.sandbox, answer)
        with ThreadPoolExecutor(6) as pool:
            self.assertEqual(list(pool.map(lambda _: request(proxy.addr, "/a")[0], range(6))), [200] * 6)
        self.assertEqual(request(proxy.addr, "/a")[0], 200)
        self.assertEqual([node == received[0] for node in received[6:]], [True, True, False])

    def test_a_proxy_out_of_descriptors_blames_no_node(self):
        proxy = proxy_to_mocks(self.sandbox, lambda *_: reply(), "fail_fast = true")
        pid = proxy.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        for _ in range(6):
            with contextlib.closing(http.client.HTTPConnection(proxy.addr, timeout=30)) as client:
                client.connect()
                # Accepted by the time that a later connection is answered.
                self.assertEqual(request(proxy.addr, "/gpu/")[0], 503)
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
                client.request("GET", "/a")
                self.assertGreaterEqual(client.getresponse().status, 500)
                resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        self.assertEqual(proxy.total("ketama_node_up"), 3)

"""Purges crossed with fills, restarts and changes of address, on real nginx caches."""

import collections
import contextlib
import os
import random
import re
import resource
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import HOST, LiveTest, Mock, Nginx, free_addr, proxy_to, proxy_to_mocks, reply, request, wait_until
from tier import Tier

SCHEMA_OF_0_3 = """
    CREATE TABLE purges (id INTEGER PRIMARY KEY, at, host, target);
    CREATE INDEX purges_by_time ON purges (at);
    CREATE TABLE nodes (name PRIMARY KEY, position, joined);
    CREATE TABLE fleets (source PRIMARY KEY, document, used);"""


@contextlib.contextmanager
def open_database(path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        yield database


def wait_until_caught_up(proxies):
    wait_until(lambda: not any(proxy.total("ketama_purges_pending") for proxy in proxies), "no pending purge")


class Purges(LiveTest):
    def setUp(self):
        super().setUp()
        self.versions, self.fetch_counts = collections.Counter(), collections.Counter()
        self.tier = Tier(self.sandbox, origin=Mock(self.sandbox, self.respond), settings='timeouts = { purge = "3s" }')

    def respond(self, incoming):
        self.fetch_counts[incoming.path] += 1
        return reply(str(self.versions[incoming.path]))

    def get_version(self, server, path, headers=()):
        status, body, _ = request(server.addr, path, headers=headers)
        self.assertEqual(status, 200)
        return int(body)

    def edit_and_purge(self, path, proxy_index=0):
        self.versions[path] += 1
        return request(self.tier.proxies[proxy_index].admin, path, "PURGE")[0]

    def test_no_proxy_returns_a_purged_page_whatever_else_happens(self):
        tier, rng = self.tier, random.Random(int(os.environ.get("SEED", "1")))
        paths = [f"/page/{number}" for number in range(24)] + ["/*", "/" + "a" * 3550, "/" + "b" * 7000 + "*"]
        # For each path, the lowest version that a request which starts now may get.
        min_versions, queued = collections.Counter(), {}
        is_done, proxy_locks = threading.Event(), [threading.Lock() for _ in range(3)]

        def check_path(proxy, path):
            min_version = min_versions[path]
            status, body, _ = request(proxy.addr, path)
            if status == 200:
                self.assertGreaterEqual(int(body), min_version, f"{path[:20]} through {proxy.name}")
            return status == 200

        def send_gets(seed):
            client_rng, success_count = random.Random(seed), 0
            for _ in range(100_000):
                if is_done.is_set():
                    break
                with proxy_locks[seed]:
                    success_count += check_path(client_rng.choice(tier.proxies), client_rng.choice(paths))
                time.sleep(0.001)
            return success_count

        def purge_some():
            for path in rng.sample(paths, 6):
                status = self.edit_and_purge(path, rng.randrange(2))
                self.assertIn(status, [200, 202])
                (min_versions if status == 200 else queued)[path] = self.versions[path]
                for proxy in tier.proxies:
                    check_path(proxy, path)

        fleet, addrs = {"percent": None, "drained": ()}, [cache.addr for cache in tier.caches]

        def publish_fleet(**changes):
            fleet.update(changes)
            standby_of = {cache.addr: addr for cache, addr in zip(tier.caches, addrs, strict=True)}
            tier.publish(re.sub(r"127[\d.:]+", lambda match: standby_of[match[0]], tier.fleet(**fleet)))

        def swap_with_standby():
            index = rng.randrange(6)
            addrs[index], addrs[6] = addrs[6], addrs[index]
            publish_fleet()

        def restart_cache():
            addr = addrs[rng.randrange(6)]
            cache = next(cache for cache in tier.caches if cache.addr == addr)
            cache.kill()
            purge_some()
            cache.start()
            wait_until_caught_up(tier.proxies)
            for path, version in queued.items():
                min_versions[path] = max(min_versions[path], version)

        def restart_proxy():
            with contextlib.ExitStack() as stack:
                for lock in proxy_locks:
                    stack.enter_context(lock)
                rng.choice(tier.proxies).restart()

        actions = [
            lambda: publish_fleet(percent=rng.choice([None, 0, 50, 100])),
            lambda: publish_fleet(drained=rng.sample(range(6), rng.randrange(3))),
            swap_with_standby,
            restart_cache,
            restart_proxy,
        ]
        # A proxy cannot purge an address that it has never heard of, so the standby first takes a turn.
        for _ in range(2):
            addrs[0], addrs[6] = addrs[6], addrs[0]
            publish_fleet()
        fill_count = 0
        with ThreadPoolExecutor(len(proxy_locks)) as pool:
            clients = [pool.submit(send_gets, seed) for seed in range(len(proxy_locks))]
            try:
                for _ in range(40):
                    # A URL that has been purged is never filled, so new ones keep coming.
                    for index in rng.sample(range(24), 8):
                        paths[index] = f"/page/{rng.random()}"
                        check_path(tier.proxies[0], paths[index])
                    rng.choice(actions)()
                    fill_count += sum(proxy.metrics()['ketama_answers_total{source="fill"}'] for proxy in tier.proxies)
                    purge_some()
            finally:
                is_done.set()
            self.assertTrue(all(client.result() > 100 for client in clients))
        self.assertTrue(queued and fill_count)

    def test_a_first_get_that_overlaps_a_purge_keeps_no_old_page(self):
        peer, owner = self.tier.caches[:2]

        def purge_owner(path, delay):
            time.sleep(delay)
            request(owner.addr, path, "PURGE")

        rng = random.Random(1)
        with ThreadPoolExecutor(2) as pool:
            for path in (f"/{number}" for number in range(400)):
                self.get_version(peer, path)
                self.versions[path] += 1
                purge = pool.submit(purge_owner, path, rng.random() / 1000)
                self.get_version(owner, path, {"X-Previous-Owner": peer.addr})
                purge.result()
                self.assertEqual(self.get_version(owner, path, {"X-Previous-Owner": peer.addr}), 1)

    def test_long_urls_are_purged_after_a_restart_and_a_star_is_no_wildcard(self):
        proxy, paths = self.tier.proxies[0], ["/" + "a" * length + "*" for length in [0, 3550, 7990, 8150]]
        for path in [*paths, "/kept"]:
            self.get_version(proxy, path)
        for cache in self.tier.caches:
            cache.kill()
            cache.start()
        self.assertEqual([(self.edit_and_purge(path), self.get_version(proxy, path)) for path in paths], [(200, 1)] * 4)
        self.get_version(proxy, "/kept")
        self.assertEqual(self.fetch_counts["/kept"], 1)

    def test_an_address_that_leaves_and_returns_has_had_its_purges(self):
        tier, paths = self.tier, [f"/{number}" for number in range(40)]
        for is_down, proxy in [(False, tier.proxies[1]), (True, tier.proxies[0])]:
            for path in paths:
                self.get_version(proxy, path)
            tier.publish(tier.fleet().replace(tier.caches[0].addr, tier.caches[6].addr))
            tier.proxies[0].restart()
            if is_down:
                tier.caches[0].kill()
            self.assertEqual({self.edit_and_purge(path) for path in paths}, {200})
            if is_down:
                tier.caches[0].start()
            tier.publish(tier.fleet())
            self.assertEqual({self.get_version(proxy, path) for path in paths}, {self.versions["/0"]})

    def test_no_node_fills_from_one_that_has_long_been_away_even_if_it_joined_since(self):
        tier, (away, other), joiner = self.tier, self.tier.caches[:2], self.tier.caches[6]
        self.get_version(away, "/a")
        away.kill()
        self.assertEqual(self.edit_and_purge("/a"), 202)
        with open_database(tier.proxies[0].database()) as database:
            database.execute("UPDATE purges SET at = at - 3600")
        tier.publish(tier.fleet(count=7))
        wait_until(lambda: tier.proxies[0].total("ketama_purges_pending") == 1, "the joiner's purge")
        tier.proxies[0].kill()
        away.start()
        for cache in [other, joiner]:
            self.assertEqual(self.get_version(cache, "/a", {"X-Previous-Owner": away.addr}), 1)
            # The first field after the version is the time until which nginx holds the file valid.
            note = next(file for file in cache.folder.glob("notes/**/*") if file.is_file())
            self.assertGreater(int.from_bytes(note.read_bytes()[8:16], "little"), time.time() + 7 * 86400)

    def test_purges_of_uncached_urls_evict_no_object(self):
        cache = self.tier.caches[0]
        cache.reconfigure("keys_zone=objects:64m", "keys_zone=objects:128k")
        paths = [f"/warm/{number}" for number in range(100)]
        for path in paths:
            self.get_version(cache, path)
        self.assertEqual({request(cache.addr, f"/cold/{number}", "PURGE")[0] for number in range(1500)}, {404})
        for path in paths:
            self.get_version(cache, path)
        self.assertEqual(set(self.fetch_counts.values()), {1})

    def test_a_cache_that_cannot_write_does_not_confirm_a_purge(self):
        cache = self.tier.caches[0]
        self.get_version(cache, "/a")
        for directory in cache.folder.glob("cache/*/*"):
            directory.chmod(0o500)
            self.addCleanup(directory.chmod, 0o700)
        self.assertEqual(request(cache.addr, "/a", "PURGE")[0], 507)

    def test_objects_stored_under_the_configuration_of_0_3_are_served_and_purged(self):
        cache = self.tier.caches[0]
        current = (cache.folder / "conf.d/own.conf").read_text()
        old = (Path(__file__).parent / "data/cache-0.3.conf").read_text()
        old = old.replace("10.0.9.1:80", self.tier.origin.addr).replace("10.0.0.1:8080", cache.addr)
        old = re.sub("proxy_cache_purge .*", "", old)
        cache.reconfigure(current, old)
        self.get_version(cache, "/a")
        cache.reconfigure(old, current)
        self.get_version(cache, "/a")
        self.assertEqual((self.fetch_counts["/a"], self.edit_and_purge("/a"), self.get_version(cache, "/a")), (1, 200, 1))

    def test_900_new_urls_at_once_are_all_served(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
        cache, origin = self.tier.caches[0], self.tier.caches[1]
        origin.reconfigure("recursive_error_pages on;", "return 200 0;")
        for server in [origin, cache]:
            server.reconfigure("worker_connections 768", "worker_connections 8192", "../nginx.conf")
        cache.reconfigure(self.tier.origin.addr, origin.addr)
        cache.signal(signal.SIGSTOP)
        with ThreadPoolExecutor(900) as pool:
            responses = [pool.submit(request, cache.addr, f"/{number}") for number in range(900)]
            time.sleep(1)
            queue = Path("/proc/net/tcp").read_text()
            cache.signal(signal.SIGCONT)
            self.assertEqual({response.result()[0] for response in responses}, {200})
        listener = re.search(rf":{int(cache.addr.split(':')[1]):04X} 0+:0+ 0A \w+:(\w+)", queue)
        self.assertGreater(int(listener[1], 16), 512, "connections past nginx's default backlog were dropped")

    def test_a_peer_writes_no_temporary_file_for_a_fill(self):
        peer, body = self.tier.caches[0], b"x" * 40_000_000
        peer.reconfigure(self.tier.origin.addr, Mock(self.sandbox, lambda _: reply(body)).addr)
        peer.reconfigure("error_log stderr;", "error_log stderr warn;", "../nginx.conf")
        request(peer.addr, "/large")
        response = request(peer.addr, "/large", headers={"X-Cache-Step": "fill"})
        self.assertEqual(len(response[1]), len(body))
        self.assertNotIn("buffered to a temporary file", peer.log())


class LargeFleet(LiveTest):
    def test_a_burst_of_purges_reuses_connections_and_leaves_descriptors_for_requests(self):
        node_count, purge_count, descriptor_limit = 200, 64, 1024
        port = free_addr().split(":")[1]
        addrs = [f"127.1.0.{number + 1}:{port}" for number in range(node_count)]
        listeners = "".join(f"listen {addr};" for addr in addrs)
        config = f"""log_format connection '$request_method $connection';
            server {{ {listeners} access_log seen.log connection; return 200 ok; }}"""
        nodes = Nginx(self.sandbox, "nodes", addrs[-1], config, connections=1000)
        proxy = proxy_to(self.sandbox, addrs, 'timeouts = { purge = "25s" }')
        proxy.command = ["prlimit", f"--nofile={descriptor_limit}", *proxy.command]
        proxy.restart()

        def purge_and_get(number):
            return request(proxy.admin, f"/{number}", "PURGE")[0], request(proxy.addr, f"/{number}")[0]

        with ThreadPoolExecutor(16) as pool:
            self.assertEqual(set(pool.map(purge_and_get, range(purge_count))), {(200, 200)})
        connections = [connection for method, connection in nodes.seen() if method == "PURGE"]
        self.assertGreater(len(connections), node_count * (purge_count - 1))
        self.assertLessEqual(len(set(connections)), descriptor_limit // 4)


class Overload(LiveTest):
    def test_a_delivery_is_not_cancelled_because_it_waited_behind_others(self):
        paths, delivered, connections = [f"/{number}" for number in range(120)], set(), set()

        def answer(incoming):
            delivered.add(incoming.path)
            connections.add(incoming.client_address)
            time.sleep(0.7)
            return reply()

        proxy = proxy_to_mocks(self.sandbox, answer, 'timeouts = { purge = "3s" }', count=1)
        with ThreadPoolExecutor(len(paths)) as pool:
            statuses = set(pool.map(lambda path: request(proxy.admin, path, "PURGE")[0], paths))
        self.assertEqual(statuses, {200, 202})
        wait_until_caught_up([proxy])
        self.assertEqual(delivered, set(paths))
        # A cancelled delivery closes its connection.
        self.assertEqual(len(connections), 16)


class Log(LiveTest):
    def start_proxy(self, count=2):
        """Its nodes record their purges, and hang up on any that `is_failing` picks."""
        self.purged, self.is_failing = collections.defaultdict(set), lambda _: False

        def respond(incoming):
            if incoming.command == "PURGE":
                if self.is_failing(incoming):
                    return None
                self.purged[incoming.node].add(incoming.path)
            return reply(incoming.node)

        return proxy_to_mocks(self.sandbox, respond, count=count)

    def test_a_damaged_file_is_set_aside_and_counted_and_purges_go_on(self):
        proxy = self.start_proxy()
        for damage in [lambda _: b"garbage" * 1000, lambda old: old[:8192], lambda old: old[:-100], lambda _: b""]:
            self.assertEqual(request(proxy.admin, "/a", "PURGE")[0], 200)
            proxy.kill()
            path = proxy.database()
            damaged = damage(path.read_bytes())
            path.write_bytes(damaged)
            proxy.start()
            self.assertEqual((request(proxy.admin, "/b", "PURGE")[0], proxy.total("ketama_state_damaged_total")), (200, 1))
            self.assertIn(damaged, [file.read_bytes() for file in path.parent.glob("state.sqlite.damaged-*")])

    def test_a_file_from_a_newer_version_is_refused_by_name_and_kept(self):
        proxy = self.start_proxy()
        proxy.kill()
        with open_database(proxy.database()) as database:
            database.execute("PRAGMA user_version = 99")
        proxy.start()
        status, text, _ = request(proxy.admin, "/a", "PURGE")
        self.assertEqual((status, request(proxy.addr, "/a")[0], proxy.total("ketama_state_damaged_total")), (503, 200, 0))
        self.assertIn("has version 99, from a newer ketama-proxy", text)

    def restart_with_log_of_0_3(self, proxy, purge_count, positions):
        proxy.kill()
        path = proxy.database()
        with open_database(path) as database:
            fleets = database.execute("SELECT * FROM fleets").fetchall()
        for file in list(path.parent.iterdir()):
            file.unlink()
        with open_database(path) as database:
            database.executescript(SCHEMA_OF_0_3)
            purges = ((number, HOST, f"/purged/{number}".encode()) for number in range(1, purge_count + 1))
            database.executemany("INSERT INTO purges VALUES (?, unixepoch() - 3600, ?, ?)", purges)
            database.executemany("INSERT INTO nodes VALUES (?, ?, 0)", zip(proxy.nodes, positions, strict=True))
            database.executemany("INSERT INTO fleets VALUES (?, ?, ?)", fleets)
        proxy.fleet.path.unlink()
        proxy.start()

    def test_a_file_from_0_3_keeps_its_fleet_and_what_each_node_owes(self):
        proxy = self.start_proxy()
        self.restart_with_log_of_0_3(proxy, 5, [3, 3])
        wait_until_caught_up([proxy])
        self.assertEqual(self.purged, {node: {"/purged/4", "/purged/5"} for node in proxy.nodes})
        with open_database(proxy.database()) as database:
            self.assertEqual(database.execute("PRAGMA user_version").fetchone(), (1,))

    def test_a_node_that_is_far_behind_serves_at_once_and_purges_only_what_is_asked_for(self):
        proxy = self.start_proxy(count=1)
        self.is_failing = lambda incoming: incoming.path == "/purged/1" and time.sleep(4)
        self.restart_with_log_of_0_3(proxy, 100_000, [0])
        with self.within(3):
            paths = ["/purged/99999", *(f"/other/{number}" for number in range(50))]
            self.assertEqual({request(proxy.addr, path)[0] for path in paths}, {200})
            self.assertEqual(request(proxy.admin, "/new", "PURGE")[0], 200)
        self.assertEqual(self.purged[proxy.nodes[0]] & set(paths), {"/purged/99999"})
        self.assertGreater(proxy.total("ketama_purges_pending"), 90_000)

    def test_a_url_that_a_node_hangs_up_on_is_reported_and_blocks_no_other(self):
        proxy = self.start_proxy(count=1)
        self.is_failing = lambda incoming: incoming.path == "/bad"
        statuses = [request(proxy.admin, path, "PURGE")[0] for path in ["/bad", "/good"]]
        self.assertEqual([*statuses, request(proxy.addr, "/good")[0]], [202, 200, 200])
        self.assertEqual((proxy.total("ketama_purges_missed_total"), proxy.total("ketama_purges_pending")), (1, 0))

    def test_xdg_state_home_is_used_unless_there_is_state_in_the_home_directory(self):
        proxy = self.start_proxy()
        settings, command = proxy.folder / "proxy.toml", proxy.command
        settings.write_text(settings.read_text().replace('state_dir = "state"', ""))
        for state_home, expected in [("first", {"first"}), (None, {"first", ".local"}), ("second", {"first", ".local"})]:
            proxy.kill()
            variable = f"XDG_STATE_HOME={proxy.folder / state_home if state_home else ''}"
            proxy.command = ["env", f"HOME={proxy.folder}", variable, *command]
            proxy.start()
            used = {path.relative_to(proxy.folder).parts[0] for path in proxy.folder.glob("**/state.sqlite")}
            self.assertEqual(used - {"state"}, expected)

    def test_the_file_of_0_2_is_read_only_at_start_up_and_after_an_upgrade(self):
        proxy = self.start_proxy(count=1)
        path = proxy.folder / "run/purges.json"
        content = f'{{"a": {{"purges": [{{"host": "{HOST}", "target": [47, 97]}}]}}}}'
        path.write_text(content)
        time.sleep(1)
        path.unlink()
        proxy.upgrade().wait(30)
        path.write_text(content)
        wait_until(lambda: "/a" in self.purged[proxy.nodes[0]], "the purge")

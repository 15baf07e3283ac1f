"""The proxy's log of purges and its last good fleet, through crashes and bad disks."""

import collections
import contextlib
import json
import os
import random
import resource
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

from servers import HOST, Etcd, LiveTest, Mock, Proxy, proxy_to, proxy_to_mocks, reply, request, wait_until


class Store(LiveTest):
    def proxy(self, settings="", is_failing=lambda: False):
        """Its nodes note the purges that they confirm. They refuse the nodes and paths in `refusing`."""
        self.purged, self.refusing = collections.defaultdict(set), set()

        def answer(asked):
            if asked.command == "PURGE":
                if self.refusing & {asked.node, asked.path} or is_failing():
                    return reply(status=403)
                if asked.headers["Host"] == HOST:
                    self.purged[asked.node].add(asked.path)
            return reply(asked.node)

        return proxy_to_mocks(self.sandbox, answer, settings)

    def wait_for(self, proxy, paths):
        wait_until(lambda: all(self.purged[node] == set(paths) for node in proxy.nodes), "the deliveries")

    def test_many_purges_at_once_reach_every_node_and_none_is_served_from_one_that_refuses(self):
        proxy, paths = self.proxy(), [f"/{number}" for number in range(200)]
        self.refusing.add(proxy.nodes[0])
        with ThreadPoolExecutor(16) as pool:
            self.assertEqual(set(pool.map(lambda path: request(proxy.admin, path, "PURGE")[0], paths)), {202})
        proxy.restart()
        self.assertEqual({request(proxy.addr, path)[1] for path in paths}, set(proxy.nodes[1:]))
        self.refusing.clear()
        self.wait_for(proxy, paths)

    def test_a_url_that_every_node_refuses_is_reported_and_holds_up_no_other(self):
        proxy = self.proxy()
        self.refusing.add("/refused")
        request(proxy.admin, "/refused", "PURGE")
        self.assertEqual([request(proxy.admin, "/next", "PURGE")[0], request(proxy.addr, "/next")[0]], [200, 200])
        self.assertEqual(proxy.total("ketama_purges_missed_total"), 3)
        self.assertIn("a URL that it refuses", proxy.log())

    def test_a_node_that_fails_half_the_time_misses_no_purge(self):
        draw, paths = random.Random(1), [f"/{number}" for number in range(60)]
        proxy = self.proxy(is_failing=lambda: draw.random() < 0.5)
        for path in paths:
            request(proxy.admin, path, "PURGE")
        self.wait_for(proxy, paths)
        self.assertEqual(proxy.total("ketama_purges_missed_total"), 0)

    def test_a_large_fleet_can_wait_only_for_owners(self):
        proxy = self.proxy("purge_owners_only = true")
        self.refusing.update(set(proxy.nodes) - {request(proxy.addr, "/a")[1]})
        self.assertEqual(request(proxy.admin, "/a", "PURGE")[0], 200)
        wait_until(lambda: "is behind with purges: it answered 403" in proxy.log(), "the reason")
        self.refusing.clear()
        self.wait_for(proxy, ["/a"])

    def test_a_node_that_falls_off_the_log_is_named(self):
        proxy = self.proxy()
        self.refusing.add(proxy.nodes[0])
        for path in ["/1", "/2", "/3"]:
            request(proxy.admin, path, "PURGE")
        with contextlib.closing(sqlite3.connect(proxy.database())) as database, database:
            database.execute("UPDATE purges SET at = at - 8 * 86400 WHERE id < 3")
        wait_until(lambda: proxy.total("ketama_purges_missed_total"), "the count")
        self.assertEqual(proxy.metrics()[f'ketama_purges_missed_total{{node="{proxy.nodes[0]}"}}'], 2)
        self.assertIn(f'"{proxy.nodes[0]}" has missed purges', proxy.log())

    def test_the_purges_that_version_0_2_left_are_taken_over_and_a_bad_file_is_reported(self):
        proxy = self.proxy()
        proxy.kill()
        owed = [{"host": HOST, "target": list(target)} for target in [b"/a", b"/b?c"]]
        (proxy.folder / "run/purges.json").write_text(json.dumps({proxy.nodes[0]: {"purges": owed, "rules_met": 1}}))
        proxy.start()
        self.wait_for(proxy, ["/a", "/b?c"])
        (proxy.folder / "run/purges.json").write_text("{")
        proxy.restart()
        wait_until(lambda: "are unreadable" in proxy.log(), "the report")

    def test_a_full_or_unusable_disk_fails_purges_and_nothing_else(self):
        proxy = self.proxy()
        proxy.kill()
        # A write past the limit then fails as on a full disk.
        proxy.command = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", *proxy.command]
        proxy.start()
        limits = resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        status, text, _ = request(proxy.admin, "/a", "PURGE")
        self.assertEqual((status, request(proxy.addr, "/a")[0]), (503, 200))
        self.assertRegex(text, "not stored: the state in .*disk")
        resource.prlimit(proxy.process.pid, resource.RLIMIT_FSIZE, limits)
        self.assertEqual(request(proxy.admin, "/a", "PURGE")[0], 200)

        proxy.kill()
        (proxy.folder / "state").rename(proxy.folder / "moved")
        (proxy.folder / "state").touch()
        proxy.start()
        self.assertEqual([request(proxy.admin, "/a", "PURGE")[0], request(proxy.addr, "/a")[0]], [503, 200])

    def test_purges_go_on_if_the_file_is_deleted(self):
        proxy = self.proxy()
        request(proxy.admin, "/before", "PURGE")
        proxy.database().unlink()
        wait_until(lambda: request(proxy.admin, "/after", "PURGE")[0] == 200, "a new file")
        self.wait_for(proxy, ["/before", "/after"])

    def test_by_default_the_state_is_in_the_home_folder_under_the_listen_address(self):
        proxy = self.proxy()
        proxy.kill()
        settings = proxy.folder / "proxy.toml"
        settings.write_text(settings.read_text().replace('state_dir = "state"', ""))
        proxy.command = ["env", f"HOME={proxy.folder}", *proxy.command]
        proxy.start()
        self.assertTrue((proxy.folder / f".local/state/ketama-proxy-{proxy.addr}/state.sqlite").exists())

    def test_a_cut_fleet_is_still_held_back_after_a_restart_and_an_upgrade(self):
        proxy = self.proxy()
        proxy.fleet.publish(f'[[nodes]]\naddr = "{proxy.nodes[0]}"\n')
        for again in [proxy.restart, lambda: proxy.upgrade().wait(30)]:
            again()
            time.sleep(0.5)
            self.assertEqual((proxy.total("ketama_node_up"), proxy.total("ketama_fleet_stale")), (3, 1))

    def test_a_fleet_that_was_last_used_long_ago_holds_back_nothing(self):
        proxy = self.proxy()
        proxy.kill()
        with contextlib.closing(sqlite3.connect(proxy.database())) as database, database:
            database.execute("UPDATE fleets SET used = used - 7200")
        proxy.fleet.publish(f'[[nodes]]\naddr = "{proxy.nodes[0]}"\n')
        proxy.start()
        self.assertEqual((proxy.total("ketama_node_up"), proxy.total("ketama_fleet_stale")), (1, 0))

    def test_a_newcomer_does_not_warm_up_again_after_a_restart(self):
        proxy, newcomer = self.proxy('warm_up = "1h"'), Mock(self.sandbox, lambda _: reply("new"))
        proxy.fleet.publish(proxy.fleet.path.read_text() + f'[[nodes]]\naddr = "{newcomer.addr}"\n')
        wait_until(lambda: proxy.total("ketama_node_up") == 4, "the newcomer")
        time.sleep(0.5)
        proxy.restart()
        self.assertIn("new", {request(proxy.addr, f"/{number}")[1] for number in range(60)})
        self.assertEqual(proxy.total("ketama_failovers_total"), 0)

    def test_a_restart_while_etcd_is_down_serves_the_last_good_fleet(self):
        etcd = Etcd(self.sandbox)
        etcd.publish(f'[[nodes]]\naddr = "{Mock(self.sandbox, lambda _: reply()).addr}"\n')
        proxy = Proxy(self.sandbox, "proxy", etcd)
        etcd.kill()
        proxy.restart()
        self.assertEqual(request(proxy.addr, "/a")[0], 200)

    def test_a_unix_socket_that_may_not_be_opened_is_passed_over(self):
        path = self.sandbox.folder / "node.sock"
        listener = self.sandbox.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        listener.listen()
        path.chmod(0)
        proxy = proxy_to(self.sandbox, [f"unix:{path}", Mock(self.sandbox, lambda _: reply()).addr])
        if os.geteuid() == 0:
            proxy.kill()
            proxy.command = ["setpriv", "--bounding-set=-dac_override", *proxy.command]
            proxy.start()
        self.assertEqual({request(proxy.addr, f"/{number}")[0] for number in range(40)}, {200})
        self.assertGreater(proxy.total("ketama_failovers_total"), 0)

"""Peer fill and purges, on real nginx caches with the configuration that we ship."""

import collections
import email.utils
import gzip
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import LiveTest, Mock, reply, request, wait_until
from tier import Tier, paths

SOURCES = ["hit", "fill", "origin"]
VARIANTS = [{}, {"Accept-Encoding": "gzip"}, {"Accept-Language": "fr"}]


class Site(Mock):
    """An origin whose body says how often the path has been fetched, and which version it is."""

    def __init__(self, sandbox):
        super().__init__(sandbox, self.answer)
        self.skew = 0
        self.fetches, self.versions, self.headers = collections.Counter(), collections.Counter(), lambda _: []

    def answer(self, asked):
        self.fetches[asked.path] += 1
        body = f"version {self.versions[asked.path]}, fetch {self.fetches[asked.path]}".encode()
        headers = [("Date", email.utils.formatdate(time.time() + self.skew, usegmt=True)), *self.headers(asked.path)]
        if "gzip" in asked.headers.get("Accept-Encoding", ""):
            body, headers = gzip.compress(body), [*headers, ("Content-Encoding", "gzip")]
        return reply(body, 200, headers)


class Caches(LiveTest):
    def setUp(self):
        super().setUp()
        self.site = Site(self.sandbox)
        self.tier = Tier(self.sandbox, origin=self.site, settings='timeouts = { purge = "1s" }')

    def get(self, path, headers=()):
        status, body, _ = request(self.tier.proxies[1].addr, path, headers=headers)
        self.assertEqual(status, 200)
        return body

    def versions(self, urls):
        return {self.get(path, headers).split(",")[0] for path in urls for headers in VARIANTS}

    def edit(self, urls):
        self.site.versions.update(urls)
        return {self.tier.purge(path)[0] for path in urls}

    def moved(self, prefix):
        return self.tier.moved([f"/{prefix}/{number}" for number in range(20)])[0]

    def test_what_the_origin_forbids_is_never_cached_by_way_of_a_peer(self):
        self.tier.publish(self.tier.fleet(100))
        for name, value in [("X-Accel-Expires", "0"), ("Cache-Control", "private"), ("Set-Cookie", "user=1")]:
            self.site.headers, (path, _, _) = lambda _, header=(name, value): [header], self.moved(name)
            self.assertEqual([self.get(path) for _ in range(3)], [f"version 0, fetch {n}" for n in (1, 2, 3)])

    def test_a_filled_copy_has_the_originals_headers_and_expires_with_it(self):
        self.site.skew = 60
        soon = time.time() + 4.5
        lifetimes = {
            "max-age": [("Cache-Control", "public"), ("Cache-Control", "max-age=4")],
            "s-maxage": [("Cache-Control", "max-age=600, s-maxage=4")],
            "accel": [("Cache-Control", "max-age=600"), ("X-Accel-Expires", "4")],
            "accel-at": [("X-Accel-Expires", f"@{soon:.0f}")],
            "expires": [("Expires", email.utils.formatdate(soon, usegmt=True))],
        }
        modified = ("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.site.headers = lambda path: [modified, *lifetimes[path.split("/")[1]]]
        urls = [self.moved(kind)[0] for kind in lifetimes]

        def shown(path):
            _, body, headers = request(self.tier.proxies[1].addr, path)
            names = {name.lower() for name in headers} - {"date", "x-node"}
            return body, {name: ", ".join(headers.get_all(name)) for name in names}

        originals, start = [shown(path) for path in urls], time.monotonic()
        self.tier.publish(self.tier.fleet(100))
        time.sleep(start + 2.5 - time.monotonic())
        self.assertEqual([shown(path) for path in urls], originals)
        # With its peer gone, the new owner has only its own copy.
        self.tier.publish(self.tier.fleet(committed=True))
        self.assertEqual([shown(path) for path in urls], originals)
        time.sleep(start + 6.1 - time.monotonic())
        self.assertEqual({self.get(path) for path in urls}, {"version 0, fetch 2"})

    def test_if_the_peer_misses_fails_or_hangs_the_origin_is_asked_once_and_soon(self):
        self.tier.publish(self.tier.fleet(100))
        path, old, _ = self.moved("miss")
        self.assertEqual(self.get(path), "version 0, fetch 1")
        self.assertEqual(request(old.addr, path)[1], "version 0, fetch 2", "the peer kept a copy")

        path, old, _ = self.moved("hung")
        old.signal(signal.SIGSTOP)
        with self.within(2):
            self.assertEqual(self.get(path), "version 0, fetch 1")
        old.signal(signal.SIGCONT)

        path, old, _ = self.moved("broken")
        old.reconfigure("recursive_error_pages on;", "return 500;")
        self.assertEqual(self.get(path), "version 0, fetch 1")

    def test_a_peer_that_pauses_in_the_middle_of_a_body_still_fills(self):
        def answer(asked):
            if asked.headers["X-Cache-Step"] != "fill":
                return reply("", 204)
            whole = reply("x" * 100_000)
            asked.wfile.write(whole[:50_000])
            time.sleep(2)
            return whole[50_000:]

        cache, peer = self.tier.caches[0], Mock(self.sandbox, answer).addr
        cache.reconfigure('default "";\n    include', f'default ""; {peer} {peer}; include')
        self.assertEqual(request(cache.addr, "/a", headers={"X-Previous-Owner": peer})[:2], (200, "x" * 100_000))

    def test_a_purge_takes_every_variant_from_every_node_that_a_key_may_return_to(self):
        self.site.headers = lambda _: [("Vary", "Accept-Encoding, Accept-Language")]
        tier, urls = self.tier, paths("purge", 24)
        fleets = [tier.fleet(count=7), tier.fleet(count=7, drained=[0, 3]), tier.fleet(100, count=7)]
        fleets.append(tier.fleet(committed=True, count=7).replace('capabilities = ["eu"]', "", 1))
        for document in fleets:
            tier.publish(document)
            self.assertEqual(self.versions(urls), {"version 0"})
        self.assertEqual(request(tier.proxies[0].addr, urls[0], "PURGE")[0], 405)
        self.assertEqual(self.edit(urls), {200})
        for document in fleets:
            tier.publish(document)
            self.assertEqual(self.versions(urls), {"version 1"})

    def test_a_fetch_that_is_under_way_does_not_undo_a_purge(self):
        has_begun, may_end = threading.Event(), threading.Event()
        self.site.headers = lambda _: (has_begun.set(), may_end.wait(10), [])[2]
        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(self.get, "/slow")
            has_begun.wait(10)
            self.assertEqual(self.edit(["/slow"]), {200})
            may_end.set()
            self.assertEqual(slow.result(), "version 0, fetch 1")
        self.assertEqual(self.get("/slow"), "version 1, fetch 2")

    def test_a_purged_node_does_not_refill_from_a_peer_that_has_yet_to_hear(self):
        path, _, new = self.moved("race")
        self.get(path)
        self.tier.publish(self.tier.fleet(100))
        self.site.versions[path] += 1
        request(new.addr, path, "PURGE")
        self.assertEqual(self.get(path), "version 1, fetch 2")

    def test_a_node_that_is_away_gets_its_purges_when_it_returns_even_after_an_upgrade(self):
        tier, urls, away = self.tier, paths("away", 40), self.tier.caches[0]
        self.versions(urls)
        away.kill()
        self.assertEqual(self.edit(urls), {202})
        self.assertIn('"cache-0": queued', tier.purge(urls[0])[1])
        proxy = tier.proxies[0]
        proxy.upgrade().wait(30)
        wait_until(lambda: proxy.total("ketama_purges_pending") == len(urls) + 1, "the count of purges")

        away.start()
        self.assertEqual({request(proxy.addr, path)[1].split(",")[0] for path in urls}, {"version 1"})
        wait_until(lambda: proxy.total("ketama_purges_pending") == 0, "the deliveries")
        self.assertEqual({request(away.addr, path)[1].split(",")[0] for path in urls}, {"version 1"})

    def test_a_url_that_caches_reject_is_not_queued_for_ever(self):
        self.assertEqual([self.tier.purge(path)[0] for path in ["/%zz", "/" + "a" * 9000]], [200, 200])
        self.assertEqual(self.tier.proxies[0].total("ketama_purges_pending"), 0)

    def test_three_hung_nodes_cost_a_purge_one_timeout(self):
        for cache in self.tier.caches[:3]:
            cache.signal(signal.SIGSTOP)
        with self.within(1.9):
            status, text = self.tier.purge("/a")
        self.assertEqual((status, text.count("queued"), text.count("purged")), (202, 3, 3))

    def test_a_purge_says_when_no_node_had_the_url(self):
        self.get("/dir/a")
        self.assertEqual(self.tier.purge("/dir/b"), (200, "no node had this URL\n"))
        self.assertEqual(self.tier.purge("/dir/a")[1].count("purged"), 6)

    def test_a_purge_outlasts_a_crash(self):
        tier, urls, away = self.tier, paths("crash", 40), self.tier.caches[0]
        self.versions(urls)
        away.kill()
        self.assertEqual(self.edit(urls), {202})
        tier.proxies[0].kill()
        away.start()
        tier.proxies[0].start()
        self.assertEqual({request(tier.proxies[0].addr, path)[1].split(",")[0] for path in urls}, {"version 1"})

    def test_a_purge_reaches_a_node_that_was_deleted_or_not_yet_known_or_not_eligible(self):
        tier, urls, proxy = self.tier, paths("later", 60), self.tier.proxies[0]
        for cache in tier.caches:
            for path in urls:
                request(cache.addr, path)
        tier.publish(tier.fleet(count=5).replace('capabilities = ["eu"]', "", 1))
        proxy.restart()
        self.assertEqual(self.edit(urls), {200})
        tier.publish(tier.fleet(count=7))
        self.assertEqual({request(proxy.addr, path)[1].split(",")[0] for path in urls}, {"version 1"})
        wait_until(lambda: proxy.total("ketama_purges_pending") == 0, "the deliveries")
        stored = {request(cache.addr, path)[1].split(",")[0] for cache in tier.caches for path in urls}
        self.assertEqual(stored, {"version 1"})

    def test_a_newcomer_still_fills_from_its_peers_after_an_upgrade_and_a_crash(self):
        tier, urls = self.tier, paths("newcomer", 300)
        for path in urls:
            self.get(path)
        tier.publish(tier.fleet(count=7))
        tier.proxies[1].upgrade().wait(30)
        tier.proxies[1].restart()
        self.assertEqual({self.get(path) for path in urls * 2}, {"version 0, fetch 1"})
        answers = [tier.proxies[1].metrics()[f'ketama_answers_total{{source="{source}"}}'] for source in SOURCES]
        self.assertEqual((answers[0] + answers[1], answers[2]), (600, 0))
        self.assertIn(answers[1], range(20, 80))

    def test_stale_if_error_holds_when_the_origin_hangs_up(self):
        self.site.headers = lambda _: [("Cache-Control", "max-age=1, stale-if-error=600")]
        first = self.get("/stale")
        self.site.headers = None
        time.sleep(2.1)
        self.assertEqual([self.get("/stale"), request(self.tier.proxies[1].addr, "/new")[0]], [first, 502])
        self.assertEqual(self.tier.proxies[1].metrics()['ketama_answers_total{source="error"}'], 1)

    def test_disk_use_is_bounded(self):
        cache = self.tier.caches[0]
        cache.reconfigure("max_size=100g", "max_size=100k")
        self.site.headers = lambda _: [("Cache-Control", "no-store")]
        for number in range(300):
            request(cache.addr, f"/{number}")
        wait_until(lambda: sum(file.is_file() for file in cache.folder.glob("cache/**/*")) < 50, "the eviction", 90)

"""Whatever one plain nginx cache answers, the tier answers, at rest and in a ramp."""

import collections
import contextlib
import gzip
import http.client
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from servers import HOST, LiveTest, Mock, PlainCache, reply
from tier import Tier

MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"
STATUSES = [200] * 8 + [203, 204, 300, 301, 302, 404, 405, 410, 414, 451, 500, 501, 503]
CACHING = [
    [], [("Cache-Control", "max-age=600")], [("Cache-Control", "public, s-maxage=600")],
    [("Cache-Control", "max-age=600"), ("Set-Cookie", "user=1")], [("Cache-Control", "no-store")],
    [("Cache-Control", "private")], [("Expires", "Fri, 01 Jan 2100 00:00:00 GMT")], [("X-Accel-Expires", "600")],
    [("Cache-Control", "max-age=600"), ("Vary", "Accept-Language")], [("Vary", "Cookie, Accept-Encoding")],
]
METHODS = ["GET"] * 12 + ["HEAD", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
HEADERS = [
    {}, {}, {}, {"Accept-Encoding": "gzip"}, {"Accept-Encoding": "gzip"}, {"Accept-Language": "fr"},
    {"Cookie": "user=2"}, {"Authorization": "Basic eDp5"}, {"Range": "bytes=2-9"}, {"Range": "bytes=9999-"},
    {"If-None-Match": '"v1"'}, {"If-None-Match": '"v0"'}, {"If-Modified-Since": MODIFIED},
    {"Range": "bytes=0-3", "If-Range": '"v1"'}, {"If-Match": '"v0"'}, {"Cache-Control": "no-cache"},
]
# These concern one connection, the clock, or which server answered.
INCIDENTAL = {"connection", "keep-alive", "date"}


class Site(Mock):
    """Each path's status and headers follow from its name."""

    def __init__(self, sandbox):
        super().__init__(sandbox, self.answer)
        self.asked = collections.defaultdict(list)

    def answer(self, asked):
        if asked.headers["Upgrade"]:
            asked.wfile.write(b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n")
            asked.wfile.write(asked.rfile.read(4).upper())
            return None
        seen = {name.lower(): value for name, value in asked.headers.items() if name.lower() != "x-forwarded-for"}
        self.asked[asked.path].append((asked.command, seen, asked.body))
        if asked.path.startswith("/slow"):
            time.sleep(0.3)
            return reply(asked.path)
        draw = random.Random(asked.path)
        status = draw.choice(STATUSES)
        headers = [("Content-Type", "text/html"), ("ETag", '"v1"'), ("Last-Modified", MODIFIED), *draw.choice(CACHING)]
        headers += [("Location", "/elsewhere")] * (status in (301, 302))
        varied = [asked.headers[name] for name in dict(headers).get("Vary", "Host").split(", ")]
        body = f"{asked.path} {varied} " * 9 * (status != 204)
        whole = reply(body, status, headers)
        return whole[: -len(body) or None] if asked.command == "HEAD" else whole


def exchange(server, method, path, headers, body=None):
    with contextlib.closing(http.client.HTTPConnection(server.addr, timeout=10)) as connection:
        connection.request(method, path, body, {"Host": HOST, **headers})
        response = connection.getresponse()
        body = response.read()
    names = {name.lower() for name in response.headers} - INCIDENTAL
    shown = {name: response.headers.get_all(name) for name in names}
    shown["x-node"] = len(shown.get("x-node", []))
    if shown.get("content-encoding") and body:
        body = gzip.decompress(body)
    return response.status, shown, body


class Differential(LiveTest):
    maxDiff = None

    def setUp(self):
        super().setUp()
        self.sites = [Site(self.sandbox), Site(self.sandbox)]
        self.plain, self.tier = PlainCache(self.sandbox, self.sites[0]), Tier(self.sandbox, origin=self.sites[1])

    def compare(self, draw, paths, count):
        for _ in range(count):
            method, path, headers = draw.choice(METHODS), draw.choice(paths), draw.choice(HEADERS)
            body = draw.randbytes(20).hex() if method.startswith("P") or draw.random() < 0.05 else None
            answers = [exchange(server, method, path, headers, body) for server in (self.plain, self.tier.proxies[0])]
            self.assertEqual(*answers, (method, path, headers))

    def test_at_rest(self):
        self.compare(random.Random(1), [f"/{number}" for number in range(250)], 2000)
        for path, asked in self.sites[0].asked.items():
            self.assertEqual(asked, self.sites[1].asked[path], path)

    def test_in_a_ramp_only_a_copy_that_cannot_be_exact_is_fetched_again(self):
        draw, paths = random.Random(2), [f"/{number}" for number in range(200)]
        for percent in [0, 50, 100]:
            self.tier.publish(self.tier.fleet(percent))
            self.compare(draw, paths, 800)
        for path in paths:
            if random.Random(path).choice(STATUSES) in (200, 204, 301, 302):
                self.assertEqual(*(site.asked[path] for site in self.sites), path)
        self.assertGreater(self.tier.proxies[0].metrics()['ketama_answers_total{source="fill"}'], 30)

    def test_long_urls(self):
        paths = [f"/{length}".ljust(length, "x") for length in range(3000, 8001, 100)]
        for percent in [0, 100]:
            self.tier.publish(self.tier.fleet(percent))
            for path in paths:
                plain, tier = (exchange(server, "GET", path, {}) for server in (self.plain, self.tier.proxies[0]))
                # Plain nginx has no room for the longest.
                if plain[0] == random.Random(path).choice(STATUSES):
                    self.assertEqual(plain, tier, len(path))
        self.assertEqual({self.tier.purge(path)[0] for path in paths}, {200})

    def test_simultaneous_misses_are_one_fetch(self):
        for percent in [0, 100]:
            self.tier.publish(self.tier.fleet(percent))
            paths = [f"/slow/{percent}/{number}" for number in range(3)]
            with ThreadPoolExecutor(90) as pool:
                answers = pool.map(lambda path: exchange(self.tier.proxies[0], "GET", path, {})[2].decode(), paths * 30)
                self.assertEqual(list(answers), paths * 30)
            self.assertEqual([len(self.sites[1].asked[path]) for path in paths], [1, 1, 1])

    def test_a_websocket_reaches_the_origin(self):
        ip, port = self.tier.proxies[0].addr.split(":")
        with socket.create_connection((ip, int(port)), timeout=10) as client:
            client.sendall(f"GET /ws HTTP/1.1\r\nHost: {HOST}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
            self.assertIn(b" 101 ", client.recv(1000))
            client.sendall(b"ping")
            self.assertEqual(client.recv(4), b"PING")

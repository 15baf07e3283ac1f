"""Everything at once: a seeded sequence of operators' steps and mishaps, under load."""

import collections
import email.utils
import gzip
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import LiveTest, Mock, reply, request, wait_until
from tier import CACHES, Tier

PAGES = [f"/page/{number}" for number in range(40)]
STEPS = ["edit"] * 24 + ["kill", "drain", "dial"] * 6 + ["join", "upgrade"] * 2
MAX_SECONDS = 300


class Chaos(LiveTest):
    def answer(self, asked):
        headers = [("Date", email.utils.formatdate(usegmt=True)), ("Vary", "Accept-Encoding")]
        if asked.path.startswith("/account/"):
            body, headers = asked.headers["X-User"], [*headers, ("X-Accel-Expires", "0")]
        else:
            body = str(self.versions[asked.path])
        # Long enough for a purge to arrive in the middle.
        time.sleep(0.01)
        if "gzip" in asked.headers.get("Accept-Encoding", ""):
            return reply(gzip.compress(body.encode()), 200, [*headers, ("Content-Encoding", "gzip")])
        return reply(body, 200, headers)

    def browse(self, seed):
        draw, count, deadline = random.Random(seed), 0, time.monotonic() + MAX_SECONDS
        while not self.done.wait(0.002) and time.monotonic() < deadline:
            count += 1
            user, addr = f"user-{seed}-{count}", draw.choice(self.tier.proxies).addr
            path = f"/account/{draw.randrange(500)}" if draw.random() < 0.1 else draw.choice(PAGES)
            headers, oldest = {"X-User": user, "Accept-Encoding": draw.choice(["gzip", "identity"])}, self.purged[path]
            status, body, _ = request(addr, path, headers=headers)
            self.assertEqual(status, 200, path)
            if path.startswith("/account/"):
                self.assertEqual(body, user)
            else:
                self.assertGreaterEqual(int(body), oldest, path)
        return count

    def edit(self, draw):
        for path in draw.sample(PAGES, 5):
            self.versions[path] += 1
            status, _ = self.tier.purge(path)
            self.assertIn(status, [200] if self.dead is None else [200, 202])
            if status == 200:
                self.purged[path] = self.versions[path]
            else:
                self.queued[path] = self.versions[path]

    def kill(self, draw):
        """Or bring back the one that is dead."""
        if self.dead is None:
            self.dead = draw.choice(self.tier.caches[:CACHES])
            return self.dead.kill()
        self.dead.start()
        wait_until(lambda: self.tier.proxies[0].total("ketama_purges_pending") == 0, "the queued purges")
        for path, version in self.queued.items():
            self.purged[path] = max(self.purged[path], version)
        self.dead = None

    def drain(self, draw):
        self.fleet["drained"] = draw.sample(range(CACHES), draw.randrange(3))

    def dial(self, draw):
        self.fleet["percent"] = draw.choice([None, 0, 30, 70, 100])

    def join(self, _):
        self.fleet["count"] = CACHES + 1

    def upgrade(self, draw):
        draw.choice(self.tier.proxies).upgrade().wait(30)
        # The new process takes over the old one's purges a moment later.
        time.sleep(0.5)

    def test_no_stale_page_no_other_users_page_and_no_failed_request(self):
        self.versions, self.purged, self.queued = (collections.Counter() for _ in range(3))
        self.done, self.dead, self.fleet = threading.Event(), None, {}
        self.tier, draw = Tier(self.sandbox, origin=Mock(self.sandbox, self.answer)), random.Random(1)
        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(self.browse, seed) for seed in range(3)]
            try:
                for step in draw.sample(STEPS, len(STEPS)):
                    getattr(self, step)(draw)
                    self.tier.publish(self.tier.fleet(**self.fleet))
                    time.sleep(0.2)
            finally:
                self.done.set()
        self.assertGreater(sum(client.result() for client in clients), 2000)
        self.assertGreater(sum(self.purged.values()), 50)

"""Where ketama-proxy sends requests, and with which headers."""

import demo
from servers import HOST, LiveTest, Nginx, free_addr, proxy_to_mocks, reply, request, wait_until
from tier import CACHES, EU_CACHES, Tier, paths, wait_for_metric


class Routing(LiveTest):
    def test_the_demo_in_short(self):
        demo.run(8000)

    def test_the_previous_owner_is_named_only_while_it_is_healthy(self):
        tier = Tier(self.sandbox)
        tier.publish(tier.fleet(100))
        proxy = tier.proxies[0]
        path, old, new = tier.moved([f"/{number}" for number in range(20)])[0]
        request(proxy.addr, path)
        wait_until(lambda: new.seen() == [("GET", path, old.addr)], "the header")

        old.kill()
        self.assertEqual(request(proxy.admin, path, "PURGE")[0], 202)
        self.assertEqual(request(proxy.addr, path)[:2], (200, HOST + path))
        tier.sweep(paths("eject", 300))
        request(proxy.addr, path)
        wait_until(lambda: new.seen()[-1][:2] == ("GET", path), "the request")
        self.assertNotEqual(new.seen()[-1][2], old.addr)

    def test_a_cache_killed_under_load_and_brought_back(self):
        tier, urls = Tier(self.sandbox), paths("kill", 600)
        victim = tier.caches[0]
        with tier.steady_load(urls):
            tier.sweep(urls)
            victim.kill()
            wait_for_metric(tier, 'ketama_node_up{node="cache-0"}', 0)
            tier.sweep(urls)
            victim.start()
            wait_for_metric(tier, 'ketama_node_up{node="cache-0"}', 1)
        tier.check_eligibility()
        metrics = tier.proxies[0].metrics()
        for name in ['failovers_total{reason="ejected"}', 'failovers_total{reason="retry"}',
                     'ejections_total{node="cache-0"}', 'responses_total{class="2xx"}']:
            self.assertGreater(metrics[f"ketama_{name}"], 0)
        self.assertGreater(metrics["ketama_latency_seconds_count"], len(urls))
        self.assertIn('"cache-0" is back', tier.proxies[0].log())
        self.assertGreater(metrics['ketama_requests_total{node="cache-0",ring="current"}'], 0)
        self.assertGreater(metrics['ketama_ring_memory_bytes{ring="current"}'], CACHES * 625 * 160 * 8)

    def test_no_spelling_of_a_url_reaches_an_ineligible_cache(self):
        tier = Tier(self.sandbox)
        addr, eligible = tier.proxies[0].addr, {cache.name for cache in tier.caches[:EU_CACHES]}
        spellings = [(path, HOST) for path in ["/eu/", "//eu/", "/%65u/", "/x/../eu/", "/./eu%2F"]]
        spellings += [("/", host) for host in ["eu.example.com", "EU.Example.com.:80"]]
        spellings += [("http://eu.example.com/", "eu.example.com"), (f"http://{HOST}/eu/", HOST)]
        for prefix, host in spellings:
            nodes = {request(addr, f"{prefix}{n}", headers={"Host": host})[2]["X-Node"] for n in range(40)}
            self.assertEqual(nodes, eligible, (prefix, host))
        self.assertEqual(request(addr, "http://eu.example.com/")[0], 400)

        self.assertEqual(request(addr, "/gpu/1")[0], 503)
        for cache in tier.caches[:EU_CACHES]:
            cache.kill()
        self.assertEqual([request(addr, "/eu/1")[0] for _ in range(6)], [502] * 6)

    def test_a_client_cannot_name_a_peer_and_a_cache_trusts_only_those_it_knows(self):
        tier = Tier(self.sandbox)
        request(tier.proxies[0].addr, "/a", headers={"X-Previous-Owner": tier.caches[1].addr, "X-Cache-Step": "miss"})

        def seen():
            return [line for cache in tier.caches for line in cache.seen()]

        wait_until(seen, "the request")
        self.assertEqual(seen(), [("GET", "/a", "-")])

        stranger = free_addr()
        Nginx(self.sandbox, "stranger", stranger, f"server {{ listen {stranger}; return 200 poison; }}")
        self.assertEqual(request(tier.caches[0].addr, "/b", headers={"X-Previous-Owner": stranger})[1], HOST + "/b")

    def test_the_client_is_added_to_forwarded_for_and_hop_by_hop_headers_stop_here(self):
        private = [("Keep-Alive", "timeout=5"), ("X-Secret", "1"), ("X-Accel-Expires", "9"), ("Upgrade", "h2c")]
        headers = [*private, ("Connection", "keep-alive, x-secret"), ("X-Public", "1")]
        proxy = proxy_to_mocks(self.sandbox, lambda asked: reply(asked.headers["X-Forwarded-For"], 200, headers))
        _, body, seen = request(proxy.addr, "/a", headers={"X-Forwarded-For": "192.0.2.1"})
        self.assertEqual((body, request(proxy.addr, "/a")[1]), ("192.0.2.1, 127.0.0.1", "127.0.0.1"))
        self.assertEqual([name for name, _ in headers if name in seen], ["Connection", "X-Public"])
        self.assertEqual(seen["Connection"], "keep-alive")

"""Signals, upgrades, timeouts and memory."""

import contextlib
import resource
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from servers import HOST, ROOT, LiveTest, proxy_to_mocks, reply, request, wait_until
from tier import fetch_all


class Process(LiveTest):
    def connect(self, proxy, path=None):
        ip, port = proxy.addr.split(":")
        client = self.sandbox.enter_context(socket.create_connection((ip, int(port)), timeout=10))
        if path:
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        return client

    def download(self):
        """A proxy whose /slow ends only once the second event is set."""
        has_begun, may_end = threading.Event(), threading.Event()
        self.addCleanup(may_end.set)

        def answer(asked):
            whole = reply(HOST + asked.path)
            if asked.path != "/slow":
                return whole
            asked.wfile.write(whole[:-2])
            has_begun.set()
            may_end.wait(60)
            return whole[-2:]

        return proxy_to_mocks(self.sandbox, answer), has_begun, may_end

    def test_sighup_is_ignored_and_sigterm_waits_for_a_long_download_and_no_longer(self):
        proxy, has_begun, may_end = self.download()
        proxy.process.send_signal(signal.SIGHUP)
        with ThreadPoolExecutor(1) as pool:
            slow = pool.submit(request, proxy.addr, "/slow")
            self.assertTrue(has_begun.wait(10))
            proxy.process.terminate()
            time.sleep(12)
            may_end.set()
            self.assertEqual(slow.result()[1], HOST + "/slow")
        self.assertEqual(proxy.process.wait(5), 0)

    def test_purges_reach_the_successor_while_a_long_download_keeps_the_old_process(self):
        may_end = threading.Event()
        self.addCleanup(may_end.set)
        proxy = proxy_to_mocks(
            self.sandbox, lambda asked: reply(status=403) if asked.command == "PURGE" else may_end.wait(30) and reply()
        )
        self.connect(proxy, "/slow")
        self.assertEqual(request(proxy.admin, "/a", "PURGE", {"Host": HOST})[0], 202)
        old = proxy.upgrade()
        time.sleep(8)  # by now, only the successor answers
        self.assertEqual((proxy.total("ketama_purges_pending"), old.poll()), (3, None))

    def test_an_upgrade_refuses_no_connection_and_closes_none_under_a_request(self):
        proxy, has_begun, may_end = self.download()
        done, deadline = threading.Event(), time.monotonic() + 60

        def traffic():
            while not done.wait(0.002) and time.monotonic() < deadline:
                yield "/a"

        with ThreadPoolExecutor(3) as pool:
            slow = pool.submit(request, proxy.addr, "/slow")
            kept_alive = pool.submit(fetch_all, proxy, traffic())
            one_each = pool.submit(lambda: sum(fetch_all(proxy, [path]) for path in traffic()))
            has_begun.wait(10)
            old = proxy.upgrade()
            time.sleep(8)
            may_end.set()
            exit_code = old.wait(10)
            done.set()
        self.assertEqual((exit_code, slow.result()[1]), (0, HOST + "/slow"))
        self.assertGreater(min(kept_alive.result(), one_each.result()), 100)
        self.assertEqual(request(proxy.admin, "/ready")[0], 200)

    def test_idle_clients_and_one_that_stops_reading_are_timed_out(self):
        is_cut = threading.Event()

        def answer(asked):
            if asked.path != "/big":
                return reply()
            with contextlib.suppress(OSError):
                asked.wfile.write(reply(bytes(200 << 20)))
            is_cut.set()

        proxy = proxy_to_mocks(self.sandbox, answer, 'timeouts = { idle = "1s", client = "1s" }')
        self.connect(proxy, "/big")
        resource.prlimit(proxy.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        for client in [self.connect(proxy, "/a" if number < 20 else None) for number in range(240)]:
            while client.recv(1000):
                pass
        self.assertTrue(is_cut.wait(10))
        self.assertEqual(request(proxy.admin, "/metrics")[0], 200)

    def test_a_long_response_keeps_no_old_ring_but_a_waiting_request_does_and_it_shows(self):
        may_end = threading.Event()
        self.addCleanup(may_end.set)

        def answer(asked):
            asked.wfile.write(b"HTTP/1.1 101 X\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n" * (asked.path == "/ws"))
            may_end.wait(60)

        proxy = proxy_to_mocks(self.sandbox, answer)

        def edit(weight):
            proxy.fleet.publish("".join(f'[[nodes]]\naddr = "{addr}"\nweight = {weight}\n' for addr in proxy.nodes))
            wait_until(lambda: proxy.log().count("serving fleet") == weight, "the edit")
            return proxy.metrics()['ketama_ring_memory_bytes{ring="retired"}']

        for weight in range(2, 6):
            client = self.connect(proxy)
            client.sendall(f"GET /ws HTTP/1.1\r\nHost: {HOST}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
            self.assertIn(b" 101 ", client.recv(1000))
            self.assertEqual(edit(weight), 0)
        self.connect(proxy, "/waiting")
        self.assertGreater(edit(6), 3 * 5 * 160 * 8)

    def test_the_sample_settings_are_valid_and_a_misspelt_one_is_named(self):
        proxy = proxy_to_mocks(self.sandbox, lambda _: reply())
        sample = (ROOT / "pingora/proxy.toml").read_text().replace("127.0.0.1:8080", proxy.addr)
        # Each gets as far as the port that is in use.
        for settings, cause in [(sample, "cannot listen"), ("thraeds = 1\n" + sample, "thraeds")]:
            (proxy.folder / "proxy.toml").write_text(settings)
            outcome = subprocess.run(proxy.command, cwd=proxy.folder, capture_output=True, text=True, timeout=10,
                                     check=False)
            self.assertEqual(outcome.returncode, 2)
            self.assertIn(cause, outcome.stderr)

"""Clients that pause or stall, old clients, and nodes that time out."""

import contextlib
import re
import socket
import threading
import time
from pathlib import Path

from servers import Etcd, LiveTest, Mock, Proxy, proxy_to_mocks, reply, request, wait_until


class Clients(LiveTest):
    def connect(self, proxy, receive_buffer_bytes=None):
        connection = self.sandbox.enter_context(socket.socket())
        if receive_buffer_bytes:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_bytes)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", int(proxy.addr.split(":")[1])))
        return connection

    def test_a_client_may_pause_its_upload_for_longer_than_the_node_timeout(self):
        settings = 'timeouts = { node = "300ms" }'
        proxy = proxy_to_mocks(self.sandbox, lambda incoming: reply(f"[{len(incoming.body)}]"), settings)
        for length in [10, 200_000]:
            connection = self.connect(proxy)
            connection.sendall(f"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {length}\r\n\r\nx".encode())
            time.sleep(1)
            connection.sendall(b"x" * (length - 1))
            self.assertRegex(connection.makefile().read(), rf"(?s)HTTP/1.1 200 .*\[{length}\]")
        self.assertEqual(proxy.total("ketama_ejections_total"), 0)

    def test_a_node_that_times_out_gives_504(self):
        is_done = threading.Event()
        self.addCleanup(is_done.set)
        proxy = proxy_to_mocks(self.sandbox, lambda _: is_done.wait(10) and None, 'timeouts = { node = "300ms" }', 1)
        with self.within(3):
            self.assertEqual([request(proxy.addr, "/", method, body="x")[0] for method in ["GET", "POST"]], [504, 504])

    def test_http_1_0_needs_no_host(self):
        connection = self.connect(proxy_to_mocks(self.sandbox, lambda incoming: reply(f"[{incoming.headers['Host']}]")))
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        self.assertRegex(connection.makefile().read(), r"(?s)HTTP/1.\d 200 .*\[_\]")

    def test_a_stalled_client_holds_a_bounded_amount_of_memory(self):
        response, client_count = reply(b"x" * 20_000_000), 100
        proxy = proxy_to_mocks(self.sandbox, lambda _: response, count=1)

        def get_resident_kilobytes():
            return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{proxy.process.pid}/status").read_text())[1])

        before = get_resident_kilobytes()
        with contextlib.ExitStack() as stack:
            for _ in range(client_count):
                connection = stack.enter_context(self.connect(proxy, receive_buffer_bytes=4096))
                connection.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
                connection.recv(1)
            time.sleep(2)
            self.assertLess((get_resident_kilobytes() - before) / client_count, 650)

    def test_an_expired_etcd_token_is_refreshed_with_no_error(self):
        etcd = Etcd(self.sandbox, options=["--auth-token-ttl=1"])
        for step in ["role add root", "user add root:secret", "user grant-role root root", "auth enable"]:
            etcd.control(*step.split())
        etcd.control_options.append("--user=root:secret")
        nodes = [f'[[nodes]]\naddr = "{Mock(self.sandbox, lambda _: reply()).addr}"\n' for _ in range(2)]
        etcd.publish(nodes[0])
        password = self.sandbox.folder / "password"
        password.write_text("secret")
        etcd.setting = etcd.setting.replace(" }", f', password_file = "{password}", user = "root" }}')
        proxy = Proxy(self.sandbox, "proxy", etcd)
        time.sleep(6)
        etcd.publish("".join(nodes))
        wait_until(lambda: proxy.total("ketama_node_up") == 2, "the second node")
        self.assertEqual(proxy.total("ketama_fleet_errors_total"), 0, proxy.log())

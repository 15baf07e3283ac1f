"""How ketama-proxy follows a fleet file or etcd."""

import base64
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from servers import Etcd, LiveTest, Mock, Proxy, free_addr, reply, request, wait_until
from tier import Tier, paths, wait_for_metric


def cut(document, nodes):
    return document.split(f'[[nodes]]\nname = "cache-{nodes}"')[0]


class Following(LiveTest):
    def assert_survives(self, tier, fault, cause, percent):
        """The fault is logged and counted, the last good fleet serves, and the next one is taken."""
        proxy, before = tier.proxies[0], tier.proxies[0].metrics()
        repair = fault()
        wait_for_metric(tier, "ketama_fleet_stale", 1)
        tier.sweep(paths("fault", 50))
        during = proxy.metrics()
        self.assertIn(next(name for name in before if name.startswith("ketama_fleet_info")), during)
        self.assertGreater(during["ketama_fleet_errors_total"], before["ketama_fleet_errors_total"])
        self.assertIn(cause, proxy.log())
        if callable(repair):
            repair()
        tier.publish(tier.fleet(percent))
        wait_for_metric(tier, "ketama_fleet_stale", 0)
        self.assertEqual(proxy.metrics()["ketama_migration_percent"], percent)

    def test_a_broken_half_written_or_missing_file(self):
        tier = Tier(self.sandbox)
        file = tier.source
        with tier.steady_load(paths("file", 200)):
            self.assert_survives(tier, lambda: file.publish(tier.fleet(101)), "migration.percent", 1)
            self.assert_survives(tier, lambda: file.path.write_text(cut(tier.fleet(1), 1)), "5 nodes", 2)
            self.assert_survives(tier, lambda: file.publish(cut(tier.fleet(2), 4)), "2 nodes", 4)
            self.assert_survives(tier, file.path.unlink, "No such file", 3)

    def test_an_edit_in_place_and_a_kubernetes_symlink_swap(self):
        tier = Tier(self.sandbox)
        tier.source.path.write_text(tier.fleet(5))
        tier.wait_for(tier.fleet(5))

        folder = self.sandbox.folder
        for percent in (10, 20):
            (folder / f"..{percent}").mkdir()
            (folder / f"..{percent}/fleet.toml").write_text(tier.fleet(percent))
            (folder / "..link").symlink_to(f"..{percent}")
            os.replace(folder / "..link", folder / "..data")
            if not tier.source.path.is_symlink():
                (folder / "..link").symlink_to("..data/fleet.toml")
                os.replace(folder / "..link", tier.source.path)
            tier.wait_for(tier.fleet(percent))

    def test_etcd_restarted_or_holding_a_bad_document(self):
        tier = Tier(self.sandbox, Etcd)
        etcd = tier.source
        with tier.steady_load(paths("etcd", 200)):
            self.assert_survives(tier, lambda: etcd.publish("nodes = ["), "line 1", 1)
            self.assert_survives(tier, lambda: etcd.control("del", etcd.KEY), "has no key", 2)
            self.assert_survives(tier, lambda: etcd.publish(cut(tier.fleet(2), 1)), "held back", 4)
            self.assert_survives(tier, lambda: etcd.kill() or etcd.start, "etcd: ", 3)

    def test_changes_compacted_away_while_a_proxy_was_stopped_are_caught_up_with(self):
        tier = Tier(self.sandbox, Etcd)
        etcd, paused = tier.source, tier.proxies[0].process
        paused.send_signal(signal.SIGSTOP)
        etcd.kill()
        etcd.start()
        revisions = [etcd.publish(tier.fleet(percent))["header"]["revision"] for percent in (1, 2, 3)]
        etcd.control("compaction", str(revisions[-1]))
        paused.send_signal(signal.SIGCONT)
        tier.wait_for(tier.fleet(3))

    def test_a_version_that_is_held_back_still_turns_the_dial(self):
        tier = Tier(self.sandbox)
        tier.publish(tier.fleet(100))
        tier.source.publish(cut(tier.fleet(0), 2))
        tier.wait_for(tier.fleet(0))
        wait_for_metric(tier, "ketama_fleet_stale", 1)
        tier.publish(tier.fleet(0, drained=range(2, 6)))
        tier.publish(tier.fleet(0, count=2))

    def test_a_setting_lets_any_removal_through(self):
        tier = Tier(self.sandbox, settings="allow_abrupt_removals = true")
        tier.publish(tier.fleet(count=1))

    def one_node(self):
        return f'[[nodes]]\naddr = "{Mock(self.sandbox, lambda _: reply()).addr}"\n'

    def test_a_proxy_is_ready_once_etcd_has_a_fleet_even_a_large_one(self):
        etcd = Etcd(self.sandbox, options=["--max-request-bytes=9000000"])
        proxy = Proxy(self.sandbox, "proxy", etcd)
        self.assertEqual(request(proxy.admin, "/ready")[0], 503)
        # etcdctl sends no more than 2 MiB, so this goes by etcd's JSON gateway.
        pair = {"key": etcd.KEY, "value": "# padding\n" * 500_000 + self.one_node()}
        body = json.dumps({name: base64.b64encode(text.encode()).decode() for name, text in pair.items()})
        self.assertEqual(request(etcd.addr, "/v3/kv/put", "POST", {"Host": etcd.addr}, body)[0], 200)
        wait_until(lambda: request(proxy.admin, "/ready")[0] == 200, "readiness")
        self.assertEqual(request(proxy.addr, "/a")[0], 200)

    def test_a_proxy_starts_while_etcd_has_no_quorum(self):
        cluster = {name: f"http://{free_addr()}" for name in ["etcd-a", "etcd-b"]}
        with ThreadPoolExecutor(2) as pool:
            survivor, lost = pool.map(lambda name: Etcd(self.sandbox, name, cluster), cluster)
        survivor.publish(self.one_node())
        lost.kill()
        self.assertEqual(request(Proxy(self.sandbox, "proxy", survivor).addr, "/a")[0], 200)

    def test_etcd_with_tls_a_client_certificate_and_a_password(self):
        folder = self.sandbox.folder
        for name, more in [("ca", ""), ("leaf", "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE")]:
            command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
            command += f" -addext subjectAltName=IP:127.0.0.1 {more}"
            subprocess.run(command.split(), cwd=folder, check=True, stderr=subprocess.DEVNULL)
        ca, cert, key, password = (folder / name for name in ["ca.pem", "leaf.pem", "leaf.key", "password"])
        server = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={ca}", "--client-cert-auth"]
        client = [f"--cacert={ca}", f"--cert={cert}", f"--key={key}"]
        etcd = Etcd(self.sandbox, scheme="https", options=server, control=client)
        for step in ["role add root", "user add root:secret", "user grant-role root root", "auth enable"]:
            etcd.control(*step.split())
        etcd.control_options.append("--user=root:secret")
        etcd.publish(self.one_node())

        files = f'ca_file = "{ca}", cert_file = "{cert}", key_file = "{key}", password_file = "{password}"'
        etcd.setting = etcd.setting.replace(" }", f', {files}, user = "root" }}')
        password.write_text("wrong\n")
        proxy = Proxy(self.sandbox, "proxy", etcd)
        self.assertEqual(request(proxy.addr, "/a")[0], 503)
        self.assertIn("authentication failed", proxy.log())
        password.write_text("secret\r\n")
        wait_until(lambda: request(proxy.addr, "/a")[0] == 200, "the fleet")

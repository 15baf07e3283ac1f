"""Real servers on loopback: nginx as origin and caches, etcd, and ketama-proxy."""

import contextlib
import gzip
import http.client
import http.server
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / os.environ.get("PROFILE", "debug")
HOST = "example.com"

_ports = iter(range(10_000 + os.getpid() % 100 * 200, 32_000))


def free_addr(ip="127.0.0.1"):
    """From below the ephemeral range, so that no connection takes the port of a stopped server."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((ip, port))
            return f"{ip}:{port}"
    raise RuntimeError("no free port")


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what}")
        time.sleep(0.05)


def ketama(*args, stdin=None):
    """The tool's JSON output, a value for each line."""
    command = [BINARIES / "ketama", *args, "--json"]
    output = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def request(addr, path, method="GET", headers=(), body=None):
    """The status, the body and the headers."""
    with contextlib.closing(http.client.HTTPConnection(addr, timeout=30)) as connection:
        connection.request(method, path, body, {"Host": HOST, **dict(headers)})
        response = connection.getresponse()
        body = response.read()
        if response.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        return response.status, body.decode(), response.headers


class Sandbox(contextlib.ExitStack):
    """A folder and the processes started in it, all gone at the end."""

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ketama-")))
        self.folder.chmod(0o755)  # for nginx's workers


class LiveTest(unittest.TestCase):
    def setUp(self):
        self.sandbox = Sandbox()
        self.addCleanup(self.sandbox.close)

    @contextlib.contextmanager
    def within(self, seconds):
        start = time.monotonic()
        yield
        self.assertLess(time.monotonic() - start, seconds)


def reply(body="ok", status=200, headers=()):
    body = body.encode() if isinstance(body, str) else body
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", *(f"{name}: {value}" for name, value in headers)]
    return "".join(f"{line}\r\n" for line in [*lines, ""]).encode() + body


class CutShort(bytes):
    """A mock hangs up after sending this."""


class Mock(http.server.ThreadingHTTPServer):
    """Sends whatever bytes answer(request) returns, or hangs up on None."""

    request_queue_size = 128

    def __init__(self, sandbox, answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle_any(self):
                self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                self.node = self.server.addr
                answered = answer(self)
                self.wfile.write(answered or b"")
                self.close_connection = answered is None or isinstance(answered, CutShort)

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_PURGE = handle_any

        self.addr = free_addr()
        super().__init__(("127.0.0.1", int(self.addr.split(":")[1])), Handler)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        sandbox.callback(self.server_close)
        sandbox.callback(self.shutdown)

    def handle_error(self, *_):
        """Clients that leave are part of the tests."""


class Server:
    def __init__(self, sandbox, name, addr):
        self.name, self.addr, self.process = name, addr, None
        self.folder = sandbox.folder / name
        self.folder.mkdir()
        sandbox.callback(self.kill)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, cwd=self.folder, process_group=0)
        wait_until(self.is_ready, self.name)

    def is_ready(self):
        assert self.process.poll() is None, f"{self.name} exited:\n{self.log()}"
        return self.listens_on(self.addr)

    @staticmethod
    def listens_on(addr):
        ip, port = addr.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((ip, int(port))) == 0

    def log(self):
        return (self.folder / "log").read_text()

    def signal(self, number):
        """To its workers too."""
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process and self.process.poll() is None:
            self.signal(signal.SIGKILL)
            self.process.wait()
            wait_until(lambda: not self.listens_on(self.addr), f"the end of {self.name}")


class Nginx(Server):
    """With a master and workers, on the system's stock nginx.conf. `http_block` is a file in conf.d."""

    def __init__(self, sandbox, name, addr, http_block, files=(), connections=768):
        super().__init__(sandbox, name, addr)
        config = Path("/etc/nginx/nginx.conf").read_text()
        for pattern, own in [
            (r"(?m)^pid .*", "pid pid; daemon off;"),
            (r"error_log .*", "error_log stderr;"),
            (r"access_log .*", "log_format s '$request_method $request_uri $http_x_previous_owner'; access_log seen.log s;"),
            (r"worker_connections \d+", f"worker_connections {connections}"),
            (r"/etc/nginx/(conf\.d|sites-enabled)", r"\1"),
        ]:
            config, count = re.subn(pattern, own, config)
            assert count, f"the stock nginx.conf has no {pattern}"
        temp_paths = "".join(f"{use}_temp_path temp;" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (self.folder / "nginx.conf").write_text(config)
        (self.folder / "modules").symlink_to("/usr/lib/nginx/modules")
        (self.folder / "conf.d").mkdir()
        for file, content in [("own.conf", http_block), ("temp.conf", temp_paths), *files]:
            (self.folder / "conf.d" / file).write_text(content)
        nginx = shutil.which("nginx") or "/usr/sbin/nginx"
        self.command = [nginx, "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
        self.start()

    def reconfigure(self, old, new, file="own.conf"):
        self.kill()
        config = self.folder / "conf.d" / file
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))
        self.start()

    def seen(self):
        """Each request's method, target and X-Previous-Owner."""
        return [tuple(line.split()) for line in (self.folder / "seen.log").read_text().splitlines()]


class Origin(Nginx):
    """Answers with the URL itself, or with the file of that name once it has been edited."""

    def __init__(self, sandbox):
        addr = free_addr()
        server = f"""server {{
            listen {addr};
            location / {{ root edited; try_files $uri @unedited; }}
            location @unedited {{ return 200 $host$request_uri; }}
        }}"""
        super().__init__(sandbox, "origin", addr, server)

    def edit(self, path, body):
        file = self.folder / "edited" / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(body)


class Cache(Nginx):
    """Runs the configuration that we ship, with loopback addresses."""

    def __init__(self, sandbox, name, addr, origin, peers):
        config = (ROOT / "pingora/nginx/cache.conf").read_text()
        for example, real in [("10.0.9.1:80", origin.addr), ("10.0.0.1:8080", addr), ("10.0.8.0/24", "127.0.0.1")]:
            assert example in config
            config = config.replace(example, real)
        known = "".join(f"{peer} {peer};\n" for peer in peers)
        super().__init__(sandbox, name, addr, f"add_header X-Node {name}; {config}", [("peers.map", known)])


class PlainCache(Nginx):
    """One nginx with the same cache settings: the standard that the tier is held to."""

    def __init__(self, sandbox, origin):
        addr = free_addr()
        super().__init__(sandbox, "plain", addr, f"""
            upstream origin {{ server {origin.addr} max_fails=0; keepalive 32; }}
            proxy_cache_path cache keys_zone=objects:8m;
            add_header X-Node plain;
            server {{
                listen {addr};
                proxy_cache objects; proxy_cache_key $host$request_uri; proxy_cache_valid 200 1d;
                proxy_cache_lock on; proxy_no_cache $http_authorization;
                proxy_http_version 1.1; proxy_set_header Host $host; proxy_set_header Connection "";
                location / {{ proxy_pass http://origin; }}
            }}""")


class Etcd(Server):
    KEY = "/caches/fleet.toml"

    def __init__(self, sandbox, name="etcd", cluster=None, scheme="http", options=(), control=()):
        """cluster has each member's name and peer URL."""
        super().__init__(sandbox, name, free_addr())
        self.url, self.control_options = f"{scheme}://{self.addr}", list(control)
        members = cluster or {name: f"http://{free_addr()}"}
        self.command = [
            "etcd", f"--name={name}", "--data-dir=data", *options,
            f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={members[name]}", f"--initial-advertise-peer-urls={members[name]}",
            "--initial-cluster=" + ",".join(f"{member}={url}" for member, url in members.items()),
        ]
        self.setting = f'etcd = {{ endpoints = ["{self.url}"], key = "{self.KEY}" }}'
        self.start()

    def control(self, *args, stdin=None):
        command = ["etcdctl", f"--endpoints={self.url}", "--write-out=json", *self.control_options, *args]
        return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout

    def publish(self, document):
        return json.loads(self.control("put", self.KEY, stdin=document))


class FleetFile:
    def __init__(self, sandbox, name="fleet"):
        self.path = sandbox.folder / f"{name}.toml"
        self.setting = f'fleet = "{self.path}"'

    def publish(self, document):
        draft = self.path.with_suffix(".new")
        draft.write_text(document)
        draft.replace(self.path)


class Proxy(Server):
    RULES = """rules = [
        { path_prefix = "/eu/", needs = ["eu"] },
        { host = "EU.example.com", needs = ["eu"] },
        { path_prefix = "/gpu/", needs = ["gpu"] },
    ]"""

    def __init__(self, sandbox, name, source, settings=""):
        super().__init__(sandbox, name, free_addr())
        self.sandbox, self.admin = sandbox, free_addr()
        lines = [f'listen = "{self.addr}"', f'admin = "{self.admin}"', "threads = 1", 'site = "ams"', 'run_dir = "run"']
        lines += ['state_dir = "state"']
        (self.folder / "proxy.toml").write_text("\n".join([*lines, source.setting, settings, self.RULES]))
        self.command = [BINARIES / "ketama-proxy", "proxy.toml"]
        self.start()

    def restart(self):
        """As after a crash."""
        self.kill()
        self.start()

    def database(self):
        return next(self.folder.glob("state/*/state.sqlite"))

    def upgrade(self):
        """Returns the old process, which is still ending its requests."""
        old = self.process
        self.sandbox.callback(old.wait)
        self.sandbox.callback(old.kill)
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([*self.command, "--upgrade"], stdout=log, stderr=log, cwd=self.folder,
                                            process_group=0)
        wait_until((self.folder / "run/upgrade.sock").exists, "the upgrade socket")
        old.send_signal(signal.SIGQUIT)
        return old

    def total(self, metric):
        return sum(value for name, value in self.metrics().items() if name.startswith(metric))

    def is_ready(self):
        return super().is_ready() and self.listens_on(self.admin)

    def metrics(self):
        lines = request(self.admin, "/metrics")[1].splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def serves(self, fingerprint):
        return f'ketama_fleet_info{{fingerprint="{fingerprint}"}}' in self.metrics()


def proxy_to(sandbox, addrs, settings=""):
    fleet = FleetFile(sandbox)
    fleet.publish("".join(f'[[nodes]]\naddr = "{addr}"\n' for addr in addrs))
    proxy = Proxy(sandbox, "proxy", fleet, settings)
    proxy.fleet = fleet
    return proxy


def proxy_to_mocks(sandbox, answer, settings="", count=3):
    """A proxy whose nodes all answer with answer(request). request.node says which was asked."""
    addrs = [Mock(sandbox, answer).addr for _ in range(count)]
    proxy = proxy_to(sandbox, addrs, settings)
    proxy.nodes = addrs
    return proxy


def owners(fleet_path, paths):
    routes = ketama("route", fleet_path, "--site", "ams", stdin="\n".join(HOST + path for path in paths))
    return [route["nodes"][0] for route in routes]

"""`ketama import` and the placements, against the real nginx and twemproxy."""

import random
import shutil
import socket
import subprocess

from servers import BINARIES, LiveTest, Nginx, Server, free_addr, ketama, request


class Program(Server):
    def __init__(self, sandbox, name, addr, command):
        super().__init__(sandbox, name, addr)
        self.command = [shutil.which(command[0]) or f"/usr/sbin/{command[0]}", *command[1:]]
        self.start()


def converse(addr, commands):
    """Each command's whole answer, in memcached's text protocol."""
    ip, port = addr.split(":")
    with socket.create_connection((ip, int(port)), timeout=10) as connection, connection.makefile("rb") as lines:
        for command in commands:
            connection.sendall(f"{command}\r\n".encode())
            answer = [lines.readline()]
            while answer[0].startswith(b"VALUE") and answer[-1] != b"END\r\n":
                answer.append(lines.readline())
            yield b"".join(answer).decode()


class Peers(LiveTest):
    def imported(self, config):
        fleet = self.sandbox.folder / "fleet.toml"
        fleet.write_bytes(subprocess.run([BINARIES / "ketama", "import", config], capture_output=True, check=True).stdout)
        return fleet

    def test_an_imported_upstream_routes_as_nginx_does(self):
        draw, front = random.Random(1), free_addr()
        servers = [free_addr(f"127.0.0.{draw.randint(1, 9)}") for _ in range(12)] + [f"unix:{self.sandbox.folder}/n.sock"]
        lines = [f"server {name} weight={draw.randint(1, 9)};" for name in servers + servers[:2]]
        lines[5] = lines[5].replace(";", " down;")
        nodes = "".join(f"server {{ listen {name}; return 200 {name}; }}" for name in servers)
        config = f"""upstream nodes {{ hash $request_uri consistent; {"".join(lines)} }} {nodes}
            server {{ listen {front}; location / {{ proxy_pass http://nodes; }} }}"""
        fleet = self.imported(Nginx(self.sandbox, "nginx", front, config).folder / "conf.d/own.conf")

        keys = [f"/{draw.getrandbits(draw.randint(8, 400)):x}" for _ in range(2000)]
        routes = ketama("route", fleet, "--replicas", "2", stdin="\n".join(keys))
        strays = [(chosen, route) for route in routes if (chosen := request(front, route["key"])[1]) != route["nodes"][0]]
        # On a tied point, nginx's choice depends on its libc.
        self.assertLessEqual(len(strays), ketama("inspect", fleet)[0]["ties"])
        self.assertTrue(all(chosen in route["nodes"] for chosen, route in strays), strays)

    def test_odd_spacing_comments_and_quotes_are_read_as_nginx_reads_them(self):
        front, servers = free_addr(), [free_addr() for _ in range(8)]
        nodes = "".join(f"server {{ listen {name}; return 200 {name}; }}" for name in servers)
        Nginx(self.sandbox, "nodes", servers[0], nodes)
        gaps = [" ", "\t", "\n", "\r\n", " #c\n", " # it's \"; }\n", f" #\rserver {servers[0]};\n"]
        ends = ["", " ", "\n", "#rack1\n", f"#old; server {servers[1]};\n", "#{\n"]
        clutter = ["location ~ [^'\"]+x { return 200 a#b}; }", "set $a ${host}b;", "if ($a = '\\'') { return 204; }",
                   'add_header X "a\\\\";', "add_header Y a\\;b;", "add_header Z ';#';"]
        for seed in range(25):
            draw = random.Random(seed)

            def directive(*words, draw=draw):
                quoted = (draw.choice(["{}", "{}", "'{}'", '"{}"']).format(word) for word in words)
                return draw.choice(gaps).join(quoted) + draw.choice(["", *gaps]) + ";" + draw.choice(ends)

            lines = [directive("server", name, f"weight={draw.randint(1, 3)}") for name in draw.sample(servers, 5)]
            lines.insert(draw.randrange(6), directive("hash", "$request_uri", "consistent"))
            config = f"""server {{ listen {front}; {"".join(draw.sample(clutter, 6))}
                location / {{ proxy_pass http://nodes; }} }} upstream nodes{draw.choice(["", *gaps])}{{{"".join(lines)}}}"""
            nginx = Nginx(self.sandbox, f"nginx-{seed}", front, config)
            routes = ketama("route", self.imported(nginx.folder / "conf.d/own.conf"), *(f"/{n}" for n in range(60)))
            self.assertEqual([[request(front, route["key"])[1]] for route in routes], [route["nodes"] for route in routes])
            nginx.kill()

    def test_keys_written_through_twemproxy_are_on_the_node_that_an_imported_pool_names(self):
        addrs = [free_addr() for _ in range(5)]
        for number, addr in enumerate(addrs):
            Program(self.sandbox, f"memcached-{number}", addr, ["memcached", "-u", "nobody", "-U", "0", "-l", addr])
        names = {addr: f"shard-{number}" if number % 2 else "" for number, addr in enumerate(addrs)}
        servers = "".join(f"   - {addr}:{weight} {names[addr]}\n" for weight, addr in enumerate(addrs, 1))

        for key_hash in ["fnv1a_64", "md5", "crc32a"]:
            front, config = free_addr(), self.sandbox.folder / "pools.yml"
            config.write_text(f'pool:\n  listen: {front}\n  hash: {key_hash}\n  hash_tag: "{{}}"\n  servers:\n{servers}')
            stats_port = free_addr().split(":")[1]
            Program(self.sandbox, key_hash, front, ["nutcracker", "-c", config, "-a", "127.0.0.1", "-s", stats_port])
            keys = [f"{key_hash}:{shape.format(n)}" for n in range(150) for shape in ["{}", "é{}", "{{u{}}}:cart"]]
            self.assertEqual(set(converse(front, [f"set {key} 0 0 1\r\nx" for key in keys])), {"STORED\r\n"})

            routes = ketama("route", self.imported(config), stdin="\n".join(keys))
            found = 0
            for addr in addrs:
                own = [route["key"] for route in routes if route["nodes"] == [names[addr] or addr]]
                found += sum(answer.startswith("VALUE") for answer in converse(addr, [f"get {key}" for key in own]))
            self.assertEqual(found, len(keys), key_hash)

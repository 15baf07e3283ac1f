//! `ketama import`, on the captured routes of nginx and twemproxy.

use std::path::PathBuf;

use serde_json::Value;

use crate::directory::TestDirectory;

/// Loads the JSON files in `tests/data/<subdirectory>` whose names satisfy `name_filter`.
fn load_captures(subdirectory: &str, name_filter: impl Fn(&str) -> bool) -> Vec<Value> {
    let entries =
        std::fs::read_dir(format!("{}/tests/data/{subdirectory}", env!("CARGO_MANIFEST_DIR")));
    let paths = entries.unwrap().map(|entry| entry.unwrap().path());
    let is_selected = |path: &PathBuf| {
        path.extension().unwrap() == "json"
            && name_filter(path.file_name().unwrap().to_str().unwrap())
    };
    paths
        .filter(is_selected)
        .map(|path| serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
        .collect()
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Imports `content` as the file `name`, and asserts each `(key, node name)` pair in `routes`.
fn assert_routes(name: &str, content: String, routes: Vec<(&str, &str)>) {
    let directory = TestDirectory::new();
    directory.write(name, content);
    directory.write("keys", routes.iter().map(|(key, _)| format!("{key}\n")).collect::<String>());
    let lines = directory.run_json_lines(&format!(
        "ketama import {name} > fleet.toml && ketama route fleet.toml < keys"
    ));
    assert_eq!(
        lines
            .iter()
            .map(|line| (as_str(&line["key"]), as_str(&line["nodes"][0])))
            .collect::<Vec<_>>(),
        routes
    );
}

#[test]
fn an_imported_upstream_routes_as_nginx_did() {
    let captures = load_captures("nginx-routes", |name| !name.contains("collisions"));
    assert_eq!(captures.len(), 8);
    for capture in captures {
        let servers = capture["servers"].as_array().unwrap();
        let format_server = |server: &Value| {
            let parameter = if server["down"] == true { "down" } else { "max_fails=3" };
            format!(
                "  server '{}'\r\n weight={} {parameter}; # server 1.1.1.1;\r\n",
                as_str(&server["server"]),
                server["weight"]
            )
        };
        let config = format!(
            "\u{FEFF}events {{}}\r\nhttp {{ upstream plain {{ server a; }}\r\n \
             upstream caches {{ hash \"${{host}}$uri\" consistent;\r\n{}\
             server spare:80 backup; keepalive 8; }}\r\n \
             server {{ location ~ \"^/a{{2}}$\" {{ if ($a = b) {{ return 200 '}};'; }} }} }} }}",
            servers.iter().map(format_server).collect::<String>()
        );
        // Each route is `[key, server index]`.
        let routes = capture["routes"].as_array().unwrap().iter();
        let routes = routes.map(|route| {
            (as_str(&route[0]), as_str(&servers[route[1].as_u64().unwrap() as usize]["server"]))
        });
        assert_routes("nginx.conf", config, routes.collect());
    }
}

#[test]
fn an_imported_pool_routes_as_twemproxy_did() {
    let captures = load_captures("memcached-routes", |name| name.starts_with("twemproxy"));
    assert_eq!(captures.len(), 4);
    for capture in captures {
        let servers = capture["servers"].as_array().unwrap();
        let settings = &capture["settings"];
        let format_server = |server: &Value| {
            format!(
                "   - {}:{} {}\n",
                as_str(&server["addr"]),
                server["weight"],
                server["name"].as_str().unwrap_or("")
            )
        };
        let config = format!(
            "alpha:\n  listen: 127.0.0.1:22121\n  hash: {}\n  hash_tag: {}\n  servers:\n{}",
            settings["hash"],
            settings["hash_tag"],
            servers.iter().map(format_server).collect::<String>()
        );
        let get_server_name = |index: &Value| {
            let server = &servers[index.as_u64().unwrap() as usize];
            server["name"].as_str().unwrap_or(as_str(&server["addr"]))
        };
        let routes = capture["routes"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, index)| (&**key, get_server_name(index)));
        assert_routes("pools.YML", config, routes.collect());
    }
}

#[test]
fn import_notes_omitted_settings_and_refuses_unsupported_ones() {
    let directory = TestDirectory::new();
    let hash = "hash $uri consistent;";
    let two_upstreams = format!(
        "upstream a {{ {hash} server x; }} upstream b {{ {hash} server y down; server y; }}"
    );
    let duplicate_names = format!(
        "http {{ upstream c {{ {hash} server x; }} }}\n\
         stream {{ upstream c {{ hash $remote_addr consistent; server y:1; }} }}"
    );
    let many_upstreams: String =
        (0..20_000).map(|n| format!("upstream u{n} {{ {hash} server x; }}")).collect();
    for (file, content, options, expected_code, expected_message) in [
        (
            "n.conf",
            &*format!("upstream a {{ {hash} server x; server y backup; }}"),
            "",
            0,
            "backup server y",
        ),
        ("n.conf", &two_upstreams, "--name b", 0, "y is listed twice"),
        ("n.conf", &two_upstreams, "", 2, "--name: a, b"),
        ("n.conf", &two_upstreams, "--upstream c", 2, "no upstream is named \"c\""),
        ("n.conf", "upstream a { hash $uri; server x; }", "", 2, "not `hash … consistent`"),
        ("n.conf", &format!("upstream a {{ {hash} least_conn; server x; }}"), "", 2, "not `hash"),
        (
            "n.conf",
            &format!("upstream a {{ {hash} server x;\ninclude more; }}"),
            "",
            2,
            "line 2: `include`",
        ),
        ("n.conf", &format!("upstream a {{ {hash} server x server y; }}"), "", 2, "semicolon"),
        ("n.conf", &format!("upstream a {{ {hash} server ${{HOST}}:80; }}"), "", 2, "variable"),
        ("n.conf", &format!("upstream a {{ {hash} server x;"), "", 2, "line 1"),
        ("n.conf", "http { include conf.d/*; }", "", 2, "nginx -T"),
        ("n.conf", &"a {".repeat(100_000), "", 2, "ends inside a block"),
        (
            "n.conf",
            &format!("upstream a {{ {hash} sticky cookie s; server x; }}"),
            "",
            0,
            "`sticky`",
        ),
        (
            "n.conf",
            &format!("upstream a {{ {hash} server x resolve; }}"),
            "",
            0,
            "x has `resolve`: the pool of addresses behind it becomes one node",
        ),
        ("n.conf", &duplicate_names, "", 2, "--name: c@1, c@2"),
        ("n.conf", &duplicate_names, "--name c@2", 0, "hashes $remote_addr"),
        ("n.conf", &many_upstreams, "", 2, "more"),
        ("t.yml", &format!("a: {{ b: {}", "[".repeat(400_000)), "", 2, "limit"),
        (
            "t.yml",
            "a: { auto_eject_hosts: \"true\", servers: ['x:1:1'] }",
            "",
            0,
            "auto_eject_hosts",
        ),
        ("t.yml", "a: { hash: murmur, servers: ['x:1:1'] }", "", 2, "\"murmur\""),
        ("t.yml", "a: { hash: crc32, servers: ['x:1:1'] }", "", 2, "\"crc32\""),
        ("t.yml", "a: { distribution: modula, servers: ['x:1:1'] }", "", 2, "\"modula\""),
        ("t.yml", "a: { servers: ['x:1'] }", "", 2, "host:port:weight"),
        (
            "t.yml",
            "a: { auto_eject_hosts: true, servers: ['/run/m:1 m'] }",
            "--pool a",
            0,
            "auto_eject_hosts",
        ),
    ] {
        directory.write(file, content);
        let output = directory.run_script(&format!("ketama import {file} {options}"));
        assert_eq!(output.exit_code, expected_code, "{content:.80}: {}", output.stderr);
        assert!(output.stderr.contains(expected_message), "{content:.80}: {}", output.stderr);
        assert!(output.stderr.len() < 1000, "{content:.80}: {}", output.stderr);
    }
}

#[test]
fn comments_quotes_and_lua_are_read_as_nginx_reads_them() {
    let config = r#"upstream a { hash $uri consistent;
        server a:1;#rack1
        server b:1 max_conns=7;#old; server gone:1;
        "server" 'c:1'; }
        server { location ~ [^'"]+ { return 200 a#b}; }
        location / { content_by_lua_block { -- don't }
            local s = "}\"" .. '{' .. [==[ } ]] ]==] --[[ }
            ]] local t = { {} } } } }"#;
    let directory = TestDirectory::new();
    for line_end in ["\n", "\r\n", "\r"] {
        directory.write("n.conf", config.replace('\n', line_end));
        let expected = serde_json::json!([
            { "name": "a:1" }, { "name": "b:1", "max_in_flight": 7 }, { "name": "c:1" }
        ]);
        assert_eq!(directory.run_json("ketama import n.conf")["nodes"], expected);
    }
}

#[test]
fn a_repeated_server_sums_max_conns_over_its_lines_that_are_not_down() {
    let directory = TestDirectory::new();
    for (first, second, expected_limit) in [
        ("max_conns=2", "max_conns=3", Some(5)),
        ("max_conns=2", "", None),
        ("max_conns=2 down", "max_conns=3", Some(3)),
        ("max_conns=2", "down", Some(2)),
    ] {
        let servers = format!("server a:1 {first}; server a:1 {second};");
        directory.write("n.conf", format!("upstream a {{ hash $uri consistent; {servers} }}"));
        assert_eq!(
            directory.run_json("ketama import n.conf")["nodes"][0]["max_in_flight"].as_u64(),
            expected_limit
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn importing_a_large_file_uses_a_few_times_its_size_in_memory() {
    let directory = TestDirectory::new();
    let sites = "server { listen 80; location / { proxy_pass http://a; } }\n".repeat(200_000);
    let servers: String = (0..50_000).map(|n| format!("server cache-{n}:80;\n")).collect();
    directory.write("n.conf", format!("{sites} upstream a {{ hash $uri consistent; {servers} }}"));
    let server_count = directory.run_ok(
        "(ulimit -v 120000; ketama import n.conf > f.toml) && \
         ketama plan f.toml --cv 9 > /dev/null && grep -c cache- f.toml",
    );
    assert_eq!(server_count.trim(), "50000");
}

#[test]
fn a_node_that_spymemcached_names_differently_produces_a_note() {
    let directory = TestDirectory::new();
    let nodes = "nodes = [{ addr = 'cache-1:11211' }, { addr = '[::1]:11211' }, \
        { addr = '10.0.0.1:11211' }]";
    directory.write(
        "f.toml",
        format!("ring = {{ kind = 'memcached', client = 'spymemcached' }}\n{nodes}"),
    );
    for command in ["ketama inspect f.toml", "ketama diff f.toml f.toml"] {
        let notes = directory.run_script(command).stderr;
        assert!(notes.contains(r#"name = "cache-1/ITS_IP_ADDRESS:11211""#), "{notes}");
        assert!(notes.contains(r#"name = "[0:0:0:0:0:0:0:1]:11211""#));
        assert!(!notes.contains("10.0.0.1"));
    }
}

#[test]
fn spread_even_zones_balances_replicas_across_zones() {
    let directory = TestDirectory::new();
    let format_node =
        |n: usize| format!("[[nodes]]\nname = '{}{n}'\nzone = '{0}'\n", ["a", "b", "c"][n % 3]);
    directory.write("f.toml", (0..12).map(format_node).collect::<String>());
    for route in
        directory.run_json_lines("seq 200 | ketama route f.toml --replicas 5 --spread even-zones")
    {
        let count_in_zone = |zone| {
            route["nodes"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|node| as_str(node).starts_with(zone))
                .count()
        };
        assert!(
            ["a", "b", "c"].map(count_in_zone).iter().all(|count| (1..=2).contains(count)),
            "{route}"
        );
    }
}

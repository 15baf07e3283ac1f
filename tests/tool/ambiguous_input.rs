//! Inputs that the tool could misinterpret, and so report a wrong result without an error.

use crate::directory::{ScriptOutput, TestDirectory, generate_fleet};

const DUMP: &str = "nginx: the configuration file /etc/nginx/nginx.conf syntax is ok
nginx: configuration file /etc/nginx/nginx.conf test is successful
# configuration file /etc/nginx/nginx.conf:
events {}
http { upstream caches { include method.conf; include /etc/nginx/pool/*.conf; include none/*; } }

# configuration file /etc/nginx/method.conf:
hash $request_uri consistent; keepalive 8;

# configuration file /etc/nginx/pool/a.conf:
server 10.0.0.1:80 weight=2 sid=a; include pool/nested/b.conf;

# configuration file /etc/nginx/pool/nested/b.conf:
server 10.0.0.2:80;

# configuration file /etc/nginx/pool/c.conf:
server 10.0.0.3:80;
";

#[track_caller]
fn assert_refused(directory: &TestDirectory, script: &str, expected: &str) {
    let ScriptOutput { exit_code, stdout, stderr } = directory.run_script(script);
    assert_eq!(exit_code, 2, "{script}: {stderr}");
    assert!(stdout.is_empty(), "{script}: {stderr}");
    assert!(stderr.contains(expected), "{script}: {stderr}");
}

#[test]
fn binary_keys_are_refused_with_the_command_that_decodes_them() {
    let directory = TestDirectory::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for (magic, expected) in [
        (&b"\x28\xB5\x2F\xFD"[..], "zstd -dc FILE |"),
        (b"\xFD7zXZ\0", "xz -dc FILE |"),
        (b"BZh91AY&SY", "bzip2 -dc FILE |"),
        (b"\xFF\xFEa\0", "iconv -f UTF-16"),
        (b"\xFF\xFE\0\0", "iconv -f UTF-32"),
        (b"PAR1", "is binary"),
    ] {
        directory.write("keys", [magic, &Vec::from_iter((0..2000).map(|_| rng.u8(..)))].concat());
        assert_refused(&directory, "ketama inspect store.json --keys keys", expected);
    }
}

#[test]
fn lines_that_end_in_cr_are_refused_even_before_a_final_lf() {
    let directory = TestDirectory::new();
    directory.write("keys", "a\rb\rc\r\n");
    assert_refused(&directory, "ketama inspect store.json --keys keys", "end in CR alone");
}

#[test]
fn whole_log_lines_get_a_warning_and_keys_do_not() {
    let directory = TestDirectory::new();
    for (line, is_log) in [
        (r#"10.0.0.1 - - [08/Jan/2027:10:00:00 +0000] "GET /a HTTP/1.1" 200 5 "-" "curl""#, true),
        (r#"{"time":1,"uri":"/a"}"#, true),
        (r#"{ "time":1,"uri":"/a" }"#, true),
        ("{\n  \"time\": 1,\n  \"uri\": \"/a\"\n}\n{\n  \"a\": [\n    1\n  ]\n}", true),
        ("2027-01-08T10:00:00Z,10.0.0.1,GET,/a,200", true),
        ("2027-01-08T10:00:00Z|GET|/a", true),
        ("1799402400\t/a", true),
        (r#""/a""#, true),
        ("/images/w_100,h_100,c_fill,q_80/a.jpg", false),
        ("/report?from=2027-01-08T10:00:00Z", false),
        ("example.com/my holiday photo.jpg", false),
        ("{user:7}:cart", false),
    ] {
        directory.write("keys", format!("{line}\n").repeat(3));
        let output = directory.run_script("ketama inspect store.json --keys keys");
        assert_eq!(output.exit_code, 0, "{line}");
        assert_eq!(output.stderr.contains("whole log lines"), is_log, "{line}");
    }
}

#[test]
fn import_follows_the_includes_in_a_dump_on_standard_input() {
    let directory = TestDirectory::new();
    directory.write("dump", DUMP);
    let servers = "server 10.0.0.1:80 weight=2; server 10.0.0.2:80; server 10.0.0.3:80;";
    directory.write(
        "flat.conf",
        format!("upstream caches {{ hash $request_uri consistent; {servers} }}"),
    );
    assert_eq!(
        directory.run_ok("ketama import - < dump"),
        directory.run_ok("ketama import flat.conf")
    );

    directory.write("dump", DUMP.replace("server 10.0.0.2:80;", "include pool/a.conf;"));
    assert_refused(&directory, "ketama import dump", "include itself");
    directory.write("dump", DUMP.replace("include pool/nested/b.conf", "include lost.conf"));
    assert_refused(
        &directory,
        "ketama import dump",
        "lacks the included file /etc/nginx/lost.conf",
    );

    directory.write("p.yml", "pool:\n  servers:\n   - 10.0.0.1:11211:1\n");
    assert_eq!(
        directory.run_ok("ketama import - --format twemproxy < p.yml"),
        directory.run_ok("ketama import p.yml")
    );
}

#[test]
fn import_never_silently_drops_an_included_server() {
    let directory = TestDirectory::new();
    directory.write("dump", DUMP);
    let expected = directory.run_ok("ketama import dump");
    for (old, new) in [
        ("/etc/nginx/", "/etc/nginx/./"),
        ("/etc/nginx/", "/etc//nginx/"),
        ("pool/*.conf", "pool/[^b].conf"),
        ("pool/*.conf", "pool/**.conf"),
        ("server 10.0.0.3:80;", "# configuration file for the caches:\nserver 10.0.0.3:80;"),
    ] {
        directory.write("dump", DUMP.replace("/etc/nginx/pool/*", "pool/*").replace(old, new));
        assert_eq!(directory.run_ok("ketama import dump"), expected, "{new}");
    }
    let stderr = directory.run_script("ketama import dump").stderr;
    assert!(stderr.contains("`include none/*` matches no file"), "{stderr}");

    directory.write("dump", DUMP.replace("pool/*.conf", "pool/[[:alpha:]].conf"));
    assert_refused(&directory, "ketama import dump", "has a character class");
}

#[test]
fn import_refuses_an_upstream_whose_servers_or_balancer_come_from_elsewhere() {
    let directory = TestDirectory::new();
    for (directive, expected) in [
        (
            "upsync 127.0.0.1:8500/v1/kv/a upsync_type=consul;",
            "`upsync` takes servers from outside",
        ),
        ("balancer_by_lua_block { pick() }", "chooses servers in Lua"),
        ("consistent_hash $request_uri;", "Tengine"),
        ("vnswrr;", "`vnswrr` is unknown"),
    ] {
        directory.write(
            "n.conf",
            format!("upstream a {{ hash $uri consistent; server 0.0.0.1; {directive} }}"),
        );
        assert_refused(&directory, "ketama import n.conf", expected);
    }
    directory.write("n.conf", "upstream a { server 0.0.0.1; balancer_by_lua_block { pick() } }");
    assert_refused(&directory, "ketama import - < n.conf", "standard input: ");
    assert_refused(&directory, "ketama import n.conf", "it has `balancer_by_lua_block`");
}

#[test]
fn the_rings_that_plan_recommends_meet_the_target_on_this_fleet() {
    let directory = TestDirectory::new();
    for site in 0..12 {
        let nodes = generate_fleet(16, 1).replace("'n", &format!("'pop{site}-"));
        directory.write("f.toml", &nodes);
        let plan = directory.run_json("ketama plan f.toml --cv 2");
        for (kind, multiple) in
            [("smooth", &plan["smooth"]["point_multiple"]), ("v3", &plan["point_multiple"])]
        {
            directory.write(
                "g.toml",
                format!("ring = {{ kind = '{kind}', point_multiple = {multiple} }}\n{nodes}"),
            );
            assert!(
                directory.run_json_number("ketama inspect g.toml", "cv") <= 0.02,
                "{kind} at site {site}"
            );
        }
    }
}

#[test]
fn many_replicas_on_a_smooth_ring_use_a_smaller_sample_and_state_its_error() {
    let directory = TestDirectory::new();
    directory.write("f.toml", format!("ring = {{ kind = 'smooth' }}\n{}", generate_fleet(2000, 1)));
    let report = directory.run_ok("ketama inspect f.toml --replicas 30");
    assert!(report.contains("sampled on 262144 keys with a fixed seed, error 1."), "{report}");
}

#[test]
fn invalid_toml_is_refused_at_its_first_error_and_a_long_valid_file_still_loads() {
    let directory = TestDirectory::new();
    for (valid_prefix, invalid_text, line) in
        [(String::new(), "a b [\n", 1), (generate_fleet(3000, 1), "]=,", 9001)]
    {
        directory.write("junk.toml", valid_prefix + &invalid_text.repeat(5_000_000));
        assert_refused(
            &directory,
            "ulimit -v 300000; ketama inspect junk.toml",
            &format!("line {line}"),
        );
    }
    let comments = "# a comment\n".repeat(20_000);
    let long_name = "é".repeat(100_000);
    for content in [
        format!("nodes = [\n{{ name = 'a' }},\n{comments}]"),
        format!("nodes = [{{ name = \"\"\"\n{long_name}\"\"\" }}]\n{comments}"),
        format!(
            "nodes = [{}]",
            String::from_iter((0..20_000).map(|n| format!("{{ name = \"n{n}\" }},")))
        ),
    ] {
        directory.write("long.toml", content);
        directory.run_ok("ketama route long.toml a");
    }
}

#[test]
fn a_change_that_is_too_small_for_the_sample_still_exceeds_max_moved_0() {
    let directory = TestDirectory::new();
    let fleet = format!("ring = {{ kind = 'rendezvous' }}\n{}", generate_fleet(2, 100_000_000));
    directory.write("old.toml", &fleet);
    directory.write("new.toml", fleet.replacen("100000000", "100000001", 1));
    directory.run_ok("ketama diff old.toml old.toml --max-moved 0");
    let output = directory.run_script("ketama diff old.toml new.toml --max-moved 0");
    assert_eq!(output.exit_code, 1, "{}", output.stderr);
    assert!(output.stderr.contains("0.0000002% of keys move"), "{}", output.stderr);
}

#[test]
fn plan_advises_keeping_a_hash_tag() {
    let directory = TestDirectory::new();
    for (ring, has_hash_tag) in
        [("{ kind = 'v1', hash_tag = '{}' }", true), ("{ kind = 'v1' }", false)]
    {
        directory.write("f.toml", format!("ring = {ring}\n{}", generate_fleet(4, 1)));
        assert_eq!(directory.run_ok("ketama plan f.toml").contains("same hash_tag"), has_hash_tag);
    }
}

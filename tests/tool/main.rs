//! `ketama`, end to end.

mod ambiguous_input;
mod directory;
mod forecasts;
mod import;

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use compact_ketama::config::{Fleet, Format};
use compact_ketama::{Needs, Router};
use directory::{KETAMA, TestDirectory, generate_fleet};
use serde_json::json;

#[test]
fn route_agrees_with_the_library() {
    let directory = TestDirectory::new();
    let router: Router<String> = Fleet::parse(directory.read("migration.toml"), Format::Toml)
        .unwrap()
        .router(Some("ams"))
        .unwrap();
    let lines = directory.run_json_lines(
        "seq 300 | ketama route migration.toml --site AMS \
         --need EU --replicas 2 --down cache-1:8080",
    );
    assert_eq!(lines.len(), 300);
    for (key, line) in (1..).map(|key: u32| key.to_string()).zip(&lines) {
        let route = router.route_needing(&key, &Needs::new(["eu"]));
        let nodes: Vec<_> = route
            .walk()
            .map(|node| node.name())
            .filter(|&name| name != "cache-1:8080")
            .take(2)
            .collect();
        let ring = route.side().as_str();
        let previous = route.previous().map(|node| node.name());
        let expected = json!({
            "key": key, "nodes": nodes, "ring": ring, "previous": previous, "shortfall": false
        });
        assert_eq!(line, &expected);
    }
    assert!(lines.iter().any(|line| line["previous"].is_string()));
}

#[test]
fn route_spreads_replicas_and_follows_hash_tags() {
    let directory = TestDirectory::new();
    let route_nodes = |args: &str| {
        directory.run_json(&format!("ketama route store.json {args}"))["nodes"].clone()
    };
    for key in 0..10 {
        let nodes = route_nodes(&format!("--replicas 3 --spread ZONE {key}"));
        // Byte 6 of `store-N` is the digit N, and the node's zone follows from N modulo 3.
        let mut zones: Vec<_> =
            (0..3).map(|replica| nodes[replica].as_str().unwrap().as_bytes()[6] % 3).collect();
        zones.sort_unstable();
        assert_eq!(zones, [0, 1, 2]);
    }
    assert_eq!(route_nodes("--replicas 6 '{user}.cart'"), route_nodes("--replicas 6 user"));
    let route_nodes_with_crc = |args: &str| {
        directory.run_json(&format!("ketama route migration.toml --replicas 6 {args}"))["nodes"]
            .clone()
    };
    assert_eq!(route_nodes_with_crc("--hash-tags '{user}.cart'"), route_nodes_with_crc("user"));
    let shortfall = directory.run_script("ketama route store.json --replicas 4 --spread zone a");
    assert_eq!(shortfall.exit_code, 0, "{}", shortfall.stderr);
    assert!(shortfall.stderr.contains("too few nodes"), "{}", shortfall.stderr);
}

#[test]
fn keys_are_read_as_bytes_with_any_line_ending_or_byte_order_mark() {
    let directory = TestDirectory::new();
    directory.write("keys", b"\xEF\xBB\xBFa\r\n\r\n\n\xFF\x1B[2J\tb\r\nlast");
    let piped_output = directory.run_ok("ketama route store.json < keys");
    assert_eq!(piped_output, directory.run_ok(r"ketama route store.json a $'\xFF\e[2J\tb' last"));
    assert!(piped_output.contains("\n\\xff\\u{1b}[2J\\tb\tstore-"), "{piped_output}");
    assert_eq!(
        directory.run_json(r"ketama route store.json $'a\xFF'")["key_bytes"],
        json!([97, 255])
    );
}

#[test]
fn route_flushes_output_before_its_input_ends() {
    let directory = TestDirectory::new();
    let mut command = Command::new(KETAMA);
    command
        .args(["route", "store.json"])
        .current_dir(&directory.0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    writeln!(child.stdin.as_mut().unwrap(), "a").unwrap();
    let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(line.starts_with("a\tstore-"));
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_broken_pipe_exits_successfully_without_a_message() {
    for options in ["", "--json"] {
        let output = TestDirectory::new().run_script(&format!(
            "seq 200000 > keys; ketama route store.json {options} < keys | head -1"
        ));
        assert_eq!(output.exit_code, 0);
        assert_eq!(output.stdout.lines().count(), 1);
        assert_eq!(output.stderr, "");
    }
}

#[test]
fn inspect_reports_shares_and_summarizes_thousands_of_nodes_in_24_lines() {
    let directory = TestDirectory::new();
    let report = directory.run_json("ketama inspect migration.toml --need ssd");
    let shares: Vec<_> = report["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|node| node["share"].as_f64().unwrap())
        .collect();
    assert_eq!(shares.len(), 4);
    assert_eq!(shares.iter().sum::<f64>(), 1.0);
    assert!(report["cv"].as_f64() < Some(0.01));
    assert_eq!(report["fingerprint"].as_str().unwrap().len(), 16);
    assert!(report["memory_bytes"].as_u64() > report["next"]["memory_bytes"].as_u64());
    assert!(directory.run_ok("ketama inspect store.json").contains('█'));

    directory.write("many.toml", generate_fleet(3000, 1));
    assert!(directory.run_ok("ketama inspect many.toml").lines().count() <= 24);
    assert!(directory.run_ok("ketama inspect many.toml --all").lines().count() > 3000);
}

#[test]
fn reports_state_when_they_are_sampled() {
    let directory = TestDirectory::new();
    directory.write(
        "r.toml",
        format!("migration = {{ to = {{ kind = 'rendezvous' }} }}\n{}", generate_fleet(4, 1)),
    );
    assert!(directory.run_ok("ketama diff r.toml").contains("keys with a fixed seed, error 0."));
    assert!(
        directory
            .run_ok("ketama inspect r.toml")
            .contains("as far as a sample can show (sampled on")
    );
    assert_eq!(directory.run_json("ketama inspect r.toml")["next"]["cv"], 0.0);

    directory.write("x.toml", format!("ring = {{ key_hash = 'xxh3' }}\n{}", generate_fleet(4, 1)));
    let text = directory.run_ok("ketama diff r.toml x.toml");
    assert!(text.contains("sampled on"), "{text}");
    assert!(text.contains("hash keys differently"), "{text}");
}

#[test]
fn diff_forecasts_each_step_and_the_difference_between_two_percentages() {
    let directory = TestDirectory::new();
    let full_migration = directory.run_json("ketama diff migration.toml --steps 50,10%");
    let moved = full_migration["moved"].as_f64().unwrap();
    assert!((0.7..0.8).contains(&moved), "{moved}");
    assert!((full_migration["steps"][1]["cold"].as_f64().unwrap() - 0.4 * moved).abs() < 1e-12);

    directory.write("raised.toml", directory.read("migration.toml").replace("12.5", "32.5"));
    let forecast = directory.run_json_number("ketama diff migration.toml raised.toml", "moved");
    assert!((forecast - 0.2 * moved).abs() < 1e-12);
    assert_eq!(
        directory.run_json_number("ketama diff migration.toml raised.toml --site sfo", "moved"),
        0.0
    );
    let route_owners =
        |file| directory.run_ok(&format!("seq 50000 | ketama route {file} --site ams | cut -f2"));
    let moved_count = route_owners("migration.toml")
        .lines()
        .zip(route_owners("raised.toml").lines())
        .filter(|(old, new)| old != new)
        .count();
    assert!((moved_count as f64 / 50_000.0 - forecast).abs() < 0.005);
}

#[test]
fn a_mistyped_capability_fails_max_moved() {
    let directory = TestDirectory::new();
    let original = directory.read("migration.toml");
    directory.write("one.toml", original.replacen("\"eu\"", "\"ue\"", 1));
    directory.write("all.toml", original.replace("\"eu\"", "\"ue\""));

    let one_mistyped = directory.run_json("ketama diff migration.toml one.toml");
    let moved = directory.run_json_number("ketama diff migration.toml one.toml --need eu", "moved");
    assert_eq!(one_mistyped["moved"], 0.0, "{moved}");
    assert!((0.15..0.25).contains(&moved), "{moved}");
    assert_eq!(
        one_mistyped["classes"],
        json!([{ "capability": "eu", "moved": moved, "is_gone": false }])
    );
    directory.run_ok("ketama diff migration.toml one.toml --max-moved 25");
    directory.run_ok("ketama diff migration.toml one.toml --max-moved 0 --need ssd");

    let all_mistyped = directory.run_script("ketama diff migration.toml all.toml --max-moved 50");
    assert!(
        all_mistyped.stdout.contains("100.00% of the keys that need \"eu\" are left with no node")
    );
    assert_eq!(all_mistyped.exit_code, 1, "{}", all_mistyped.stderr);
    assert!(all_mistyped.stderr.contains("need \"eu\""), "{}", all_mistyped.stderr);
}

#[test]
fn diff_names_the_site_where_most_keys_move_and_node_totals_match() {
    let directory = TestDirectory::new();
    let original = directory.read("migration.toml");
    directory.write("added.toml", original.replace("\"lhr\"", "\"lhr\", \" sfo \""));
    let report = directory.run_json("ketama diff migration.toml added.toml");
    assert_eq!(report["site"], "sfo");
    let moved = report["moved"].as_f64().unwrap();
    for field in ["gained", "lost"] {
        let nodes = report["nodes"].as_array().unwrap();
        let total: f64 = nodes.iter().map(|node| node[field].as_f64().unwrap()).sum();
        assert!(moved > 0.09, "{field}: {total} of {moved}");
        assert!((total - moved).abs() < 1e-9, "{field}: {total} of {moved}");
    }

    directory.write("everywhere.toml", original.replace("sites =", "# sites ="));
    let text = directory.run_ok("ketama diff migration.toml everywhere.toml");
    assert!(text.contains("at sites that the migration does not list"), "{text}");
}

#[test]
fn a_site_outside_the_migration_gets_a_note() {
    let directory = TestDirectory::new();
    for command in ["route migration.toml key", "diff migration.toml migration.toml"] {
        let get_stderr =
            |site| directory.run_script(&format!("ketama {command} --site {site}")).stderr;
        assert!(
            get_stderr("amss").contains("applies at ams, lhr, and not at \"amss\""),
            "{command}"
        );
        assert_eq!(get_stderr("AMS"), "");
    }
}

#[test]
fn exceeding_max_moved_exits_with_1() {
    let directory = TestDirectory::new();
    directory.write("8.toml", generate_fleet(8, 10));
    directory.write("9.toml", generate_fleet(9, 10));
    let get_exit_code = |limit| {
        directory.run_script(&format!("ketama diff 8.toml 9.toml --max-moved {limit}")).exit_code
    };
    assert_eq!([get_exit_code("13"), get_exit_code("9"), get_exit_code("9 | true")], [0, 1, 1]);
}

#[test]
fn plan_recommends_the_smallest_multiple_or_reports_an_unreachable_target() {
    let directory = TestDirectory::new();
    directory.write("dc.toml", generate_fleet(2048, 625));
    assert_eq!(directory.run_json_number("ketama plan dc.toml --cv 1.01", "point_multiple"), 16.0);
    let text = directory.run_ok("ketama plan dc.toml");
    assert!(text.contains("Use kind = \"smooth\" and point_multiple = 1,"), "{text}");
    // Multiple 4 is predicted to just reach 2%, and on these nodes it just misses.
    assert!(text.contains("use kind = \"v3\" and point_multiple = 5."), "{text}");
    assert_eq!(directory.run_json("ketama plan dc.toml --cv 0.5")["smooth"]["point_multiple"], 3);
    let first_line = directory.run_ok("ketama plan dc.toml | head -1");
    assert!(
        first_line.contains("\"v3\" and point_multiple = 160. That saves 1.0 GB, and moves no key"),
        "{first_line}"
    );
    let rows = directory.run_json("ketama plan dc.toml")["forecasts"].clone();
    assert_eq!(rows[5]["moved"], 0.0);
    assert!((0.89..0.9).contains(&rows[3]["moved"].as_f64().unwrap()));
    let unreachable_target = directory.run_script("ketama plan dc.toml --cv 0.1");
    assert_eq!(unreachable_target.exit_code, 1, "{}", unreachable_target.stderr);
    assert!(
        unreachable_target.stderr.contains("no multiple reaches 0.10%"),
        "{}",
        unreachable_target.stderr
    );
}

#[test]
fn svg_charts_are_written_and_node_names_are_escaped() {
    let directory = TestDirectory::new();
    directory.write("odd.toml", r#"nodes = [{ name = "<b>\u001b[31m" }]"#);
    for command in [
        "inspect migration.toml",
        "plan migration.toml",
        "inspect odd.toml",
        "plan odd.toml --cv 0",
    ] {
        let text = directory.run_ok(&format!("rm -f out.svg; ketama {command} --svg out.svg"));
        let svg = directory.read("out.svg");
        assert!(svg.starts_with("<svg"), "{command}");
        assert!(svg.contains("<circle"), "{command}");
        assert!(!svg.contains("<b>"), "{command}");
        assert!(!text.contains('\x1B'));
    }
}

#[test]
fn errors_name_their_cause() {
    let directory = TestDirectory::new();
    directory.write("bad.toml", "[[nodes]]\nname = 'a'\nwieght = 1");
    directory.write("dc.toml", generate_fleet(2048, 625));
    directory.write(
        "apart.toml",
        "nodes = [{ name = 'a', capabilities = ['x'] }, { name = 'b', capabilities = ['y'] }]",
    );
    directory.write("fleet.yaml", "");
    directory.write("many.toml", generate_fleet(65_536, 1));
    for (script, expected_code, expected_error) in [
        ("ketama inspect bad.toml", 2, "bad.toml: line 3: nodes[0].wieght"),
        ("ketama plan missing.toml", 2, "missing.toml: No such file"),
        ("ketama inspect fleet.yaml", 2, ".toml or .json"),
        ("ketama inspect migration.toml --need eu,sdd", 2, r#""sdd""#),
        ("ketama route apart.toml --need x,y a", 2, "no node is eligible"),
        ("ketama route store.json --down store-7 a", 2, r#""store-7""#),
        ("ketama route apart.toml --down a,b key", 1, "all down"),
        (
            "head -c 1100000 /dev/zero | tr '\\0' a > key; ketama route store.json < key",
            2,
            "line 1: the key is over",
        ),
        (r"printf 'a\rb\r' | ketama route store.json", 2, "CR alone"),
        ("ketama diff store.json", 2, "has no migration"),
        ("ketama diff growing.toml --max-moved 200", 2, "from 0 to 100"),
        ("ketama plan store.json --svg nowhere/plan.svg", 2, "nowhere/plan.svg"),
        ("ketama plan store.json --svg ./store.json", 2, "would overwrite"),
        ("ln store.json link.svg; ketama inspect store.json --svg link.svg", 2, "would overwrite"),
        ("ketama inspect store.json --keys fleet.yaml", 2, "fleet.yaml has no keys"),
        ("seq 9 | gzip | ketama inspect store.json --keys -", 2, "compressed"),
        #[cfg(target_os = "linux")]
        ("ulimit -v 300000; ketama inspect dc.toml", 2, "out of memory"),
        #[cfg(target_os = "linux")]
        ("ulimit -v 60000; ketama plan many.toml", 2, "out of memory"),
    ] {
        let output = directory.run_script(script);
        assert_eq!(output.exit_code, expected_code, "{script}: {}", output.stderr);
        assert!(output.stderr.contains(expected_error), "{script}: {}", output.stderr);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn every_memory_limit_gives_a_result_or_an_out_of_memory_error() {
    let directory = TestDirectory::new();
    let names = (0..30_000).map(|index| format!("n{index}")).chain(["x".repeat(60_000)]);
    let nodes: Vec<_> = names.map(|name| json!({ "name": name })).collect();
    directory.write("many.json", json!({ "nodes": nodes }).to_string());
    for command in
        ["inspect many.json --json", "inspect many.json --all", "diff many.json many.json"]
    {
        let run_with_limit = |limit_kib| {
            directory.run_script(&format!("ulimit -v {limit_kib}; ketama {command} > /dev/null"))
        };
        let mut outputs = (30_000..250_000).step_by(6000).map(run_with_limit);
        assert_eq!(outputs.next().unwrap().exit_code, 2);
        let output = outputs.find(|output| !output.stderr.contains("out of memory")).unwrap();
        assert_eq!(output.exit_code, 0, "{command}: {}", output.stderr);
    }
}

#[test]
fn help_has_examples_and_completions_list_the_flags() {
    let directory = TestDirectory::new();
    for command in ["", "route", "inspect", "diff", "plan", "import"] {
        assert!(
            directory.run_ok(&format!("ketama {command} --help")).contains("Examples:\n  ketama")
        );
    }
    assert!(directory.run_ok("ketama completions bash").contains("--max-moved"));
}

#[test]
fn a_replica_shortfall_and_a_truncated_file_produce_notes() {
    let directory = TestDirectory::new();
    for (command, note) in [
        ("ketama inspect store.json --replicas 4 --spread zone", "only 3 of 4 replicas"),
        ("ketama diff store.json store.json --replicas 7", "only 6 of 7 replicas"),
        (
            "head -31 migration.toml > cut.toml; ketama diff migration.toml cut.toml",
            "hold this back",
        ),
    ] {
        let output = directory.run_script(command);
        assert_eq!(output.exit_code, 0, "{command}: {}", output.stderr);
        assert!(output.stderr.contains(note), "{command}: {}", output.stderr);
    }
    assert_eq!(
        directory.run_ok(r"printf 'a\n \n\t\n' | ketama route store.json").lines().count(),
        1
    );
}

//! The forecasts of `diff` and `inspect` for replicas, request files, sites and addresses.

use std::collections::HashMap;

use serde_json::json;

use crate::directory::{TestDirectory, generate_fleet};

/// Returns 12 nodes in 3 zones, with the first `relocated_count` shifted to the next zone.
fn generate_zoned_fleet(relocated_count: u32) -> String {
    let format_node = |n| {
        let shift = if n < relocated_count { 1 } else { 0 };
        let zone = (n + shift) % 3;
        format!("[[nodes]]\nname = 'n{n}'\nweight = 9\nzone = '{zone}'\n")
    };
    (0..12).map(format_node).collect()
}

#[test]
fn relabelled_rendezvous_classes_agree_with_a_full_diff_of_each_class() {
    let directory = TestDirectory::new();
    for shift in [0, 1] {
        let format_node = |n: u32| {
            // Bit `i` of `mask` gives capability `c{i}`. `shift` relabels nodes 0 and 1.
            let mask = if n < 2 { n + shift } else { n };
            let capability_bits = (0..3).filter(|bit| (mask >> bit) & 1 == 1);
            format!(
                "[[nodes]]\nname = 'n{n}'\ncapabilities = {:?}\n",
                Vec::from_iter(capability_bits.map(|bit| format!("c{bit}")))
            )
        };
        let nodes: String = (0..12).map(format_node).collect();
        directory
            .write(&format!("{shift}.toml"), format!("ring = {{ kind = 'rendezvous' }}\n{nodes}"));
    }
    let classes =
        directory.run_json("ketama diff 0.toml 1.toml")["classes"].as_array().unwrap().clone();
    assert_eq!(classes.len(), 2);
    for class in classes {
        let expected = directory.run_json_number(
            &format!("ketama diff 0.toml 1.toml --need {}", class["capability"]),
            "moved",
        );
        assert!(
            (class["moved"].as_f64().unwrap() / expected - 1.0).abs() < 0.1,
            "{class}: {expected}"
        );
    }
}

#[test]
fn a_zone_change_is_always_reported_and_fails_max_moved_with_spread() {
    let directory = TestDirectory::new();
    directory.write("old.toml", generate_zoned_fleet(0));
    directory.write("new.toml", generate_zoned_fleet(3));
    let text = directory.run_ok("ketama diff old.toml new.toml --max-moved 0");
    assert!(text.contains("n0, n1, n2"), "{text}");
    assert!(text.contains("add --replicas N and --spread"), "{text}");

    let replica_options = "--replicas 3 --spread zone";
    assert_eq!(
        directory
            .run_script(&format!("ketama diff old.toml new.toml {replica_options} --max-moved 30"))
            .exit_code,
        1
    );
    let route_replica_sets = |file| {
        let routes = directory
            .run_ok(&format!("seq 20000 | ketama route {file} {replica_options} | cut -f2"));
        let parse_set =
            |line: &str| std::collections::BTreeSet::from_iter(line.split(',').map(String::from));
        routes.lines().map(parse_set).collect::<Vec<_>>()
    };
    let moved_count = route_replica_sets("old.toml")
        .iter()
        .zip(route_replica_sets("new.toml"))
        .filter(|(old, new)| *old != new)
        .count();
    let get_moved = |keys| {
        directory.run_json_number(
            &format!("seq 20000 > keys; ketama diff old.toml new.toml {replica_options} {keys}"),
            "moved",
        )
    };
    assert_eq!(get_moved("--keys keys"), moved_count as f64 / 20_000.0);
    assert!((get_moved("") - moved_count as f64 / 20_000.0).abs() < 0.015);

    let shares =
        directory.run_json(&format!("ketama inspect old.toml {replica_options}"))["nodes"].clone();
    let zone_node_names = ["n0", "n3", "n6", "n9"];
    let zone_nodes = shares
        .as_array()
        .unwrap()
        .iter()
        .filter(|node| zone_node_names.iter().any(|name| node["name"] == *name));
    assert!(
        (zone_nodes.map(|node| node["share"].as_f64().unwrap()).sum::<f64>() - 1.0 / 3.0).abs()
            < 1e-9
    );
}

#[test]
fn real_requests_show_hot_keys_their_nodes_and_the_step_at_which_they_move() {
    let directory = TestDirectory::new();
    let mut rng = fastrand::Rng::with_seed(1);
    // Far more distinct keys than the tool tracks at once, and a hot key that starts late.
    let generate_key = |index| {
        if index > 150_000 && index % 2 == 0 {
            "/late\x1B".into()
        } else {
            format!("/{}", 1e7f64.powf(rng.f64()) as u32)
        }
    };
    let keys: Vec<String> = (0..200_000).map(generate_key).collect();
    directory.write("keys", format!("\u{FEFF}{}\r\n\r\n", keys.join("\r\n")));

    let report = directory.run_json("ketama inspect growing.toml --keys keys");
    let key_1_count = keys.iter().filter(|key| *key == "/1").count();
    assert_eq!(
        [&report["hottest"][0]["key"], &report["hottest"][1]["requests"]],
        [&json!("/late\x1B"), &json!(key_1_count)]
    );
    assert!(!directory.run_ok("ketama inspect growing.toml --keys - < keys").contains('\x1B'));

    let route_owners = |percent: u32| {
        directory.write(
            "at.toml",
            directory.read("growing.toml").replace("percent = 25", &format!("percent = {percent}")),
        );
        directory.run_ok("ketama route at.toml < keys | cut -f2")
    };
    let initial_owners = route_owners(0);
    let mut counts = HashMap::new();
    for owner in initial_owners.lines() {
        *counts.entry(owner).or_insert(0.0) += 1.0;
    }
    for node in report["nodes"].as_array().unwrap() {
        assert_eq!(node["share"], counts[node["name"].as_str().unwrap()] / 200_000.0);
    }
    let steps =
        directory.run_json("ketama diff growing.toml --keys keys --steps 30,100")["steps"].clone();
    for (step, percent) in [30, 100].into_iter().enumerate() {
        let moved_count = initial_owners
            .lines()
            .zip(route_owners(percent).lines())
            .filter(|(old, new)| old != new)
            .count();
        assert_eq!(steps[step]["moved"], moved_count as f64 / 200_000.0);
    }
}

#[test]
fn each_site_is_shown_at_its_own_percentage() {
    let directory = TestDirectory::new();
    let with_site_percent = directory
        .read("migration.toml")
        .replace("sites =", "site_percent = { AMS = 100 }\nsites =");
    directory.write("own.toml", with_site_percent);
    assert_eq!(
        directory.run_json("ketama inspect own.toml")["sites"],
        json!({ "ams": 100.0, "lhr": 12.5 })
    );
    assert!(directory.run_ok("ketama inspect own.toml").contains("100% at ams"));

    let report = directory.run_json("ketama diff migration.toml own.toml");
    let get_moved = |site_index: usize| report["sites"][site_index]["moved"].as_f64().unwrap();
    assert_eq!(report["site"], "ams");
    assert_eq!(get_moved(1), 0.0);
    assert_eq!(get_moved(2), 0.0);
    assert!(
        (get_moved(0) - 0.875 * directory.run_json_number("ketama diff own.toml", "moved")).abs()
            < 1e-9
    );
    assert!(directory.run_ok("ketama diff own.toml").contains("0% to 12.5%"));
}

#[test]
fn a_drain_moves_a_nodes_keys_and_its_removal_then_moves_none() {
    let directory = TestDirectory::new();
    directory.write("4.toml", generate_fleet(4, 10));
    directory.write("drained.toml", generate_fleet(4, 10) + "drained = true");
    directory.write("3.toml", generate_fleet(3, 10));
    assert!(
        (0.2..0.3).contains(&directory.run_json_number("ketama diff 4.toml drained.toml", "moved"))
    );
    directory.run_ok("ketama diff drained.toml 3.toml --max-moved 0");
    assert!(!directory.run_ok("seq 500 | ketama route drained.toml").contains("n3"));
    assert!(directory.run_ok("ketama inspect drained.toml").contains("Drained: n3"));
}

#[test]
fn addresses_are_reported_counted_and_checked() {
    let directory = TestDirectory::new();
    let format_fleet = |a: &str, b: &str| {
        format!("nodes = [{{ name = 'a', addr = '{a}' }}, {{ name = 'b', addr = '{b}' }}]")
    };
    let run_diff = |old: [&str; 2], new: [&str; 2]| {
        directory.write("old.toml", format_fleet(old[0], old[1]));
        directory.write("new.toml", format_fleet(new[0], new[1]));
        directory.run_script("ketama diff old.toml new.toml --max-moved 10")
    };
    let [a, b] = ["10.0.0.1:80", "cache-b:80"];
    let readdressed_output = run_diff([a, b], [a, "unix:/run/b"]);
    assert_eq!(readdressed_output.exit_code, 0);
    assert!(readdressed_output.stdout.contains("Addresses changed: 1"));
    assert!(run_diff([a, b], [b, a]).stderr.contains("100.00% of keys move"));
    let shared_output = run_diff([a, b], [a, a]);
    assert_eq!(shared_output.exit_code, 1, "{}", shared_output.stdout);
    assert!(shared_output.stdout.contains("is shared by a, b"), "{}", shared_output.stdout);
    for invalid_addr in [
        "http://10.0.0.2:80",
        "10.0.0.2:99999",
        "10.0.0.2:80:1",
        "10.0.0.2:80 ",
        "10.0.0.256:80",
        "b",
    ] {
        let refused_output = run_diff([a, b], [a, invalid_addr]);
        assert_eq!(refused_output.exit_code, 1, "{}", refused_output.stderr);
        assert!(
            refused_output.stderr.contains(&format!("{invalid_addr:?}")),
            "{}",
            refused_output.stderr
        );
        assert_eq!(run_diff(["redis://a", b], ["redis://a", invalid_addr]).exit_code, 0);
    }
}

#[test]
fn nodes_with_the_same_points_are_reported_with_a_fix() {
    let directory = TestDirectory::new();
    directory.write(
        "twins.toml",
        "nodes = [{ addr = '10.6.122.118:8080' }, { addr = '10.15.145.6:8080' }]",
    );
    let text = directory.run_ok("ketama inspect twins.toml --svg twins.svg");
    assert!(text.contains("10.6.122.118:8080 and 10.15.145.6:8080 have the same points"), "{text}");
    assert!(text.contains("another `name`"));
    assert!(directory.read("twins.svg").contains("least: 10.15.145.6:8080"));
}

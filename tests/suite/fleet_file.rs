//! Reading and applying fleet files.

use std::net::SocketAddr;

use compact_ketama::config::{Fleet, FleetError, Format, MAX_FILE_BYTES};
use compact_ketama::{Health, Kind, Node, Ring, Router, Side};

use crate::support::*;

fn parse_router(toml: &str) -> Result<Router<String>, FleetError> {
    Fleet::parse(toml, Format::Toml)?.router(Some("ams"))
}

#[test]
fn an_invalid_file_names_its_error_and_leaves_the_router_unchanged() {
    let serving_router = parse_router("nodes = [{ name = 'a' }]").unwrap();
    let before = serving_router.snapshot();
    let node_a = "\n[[nodes]]\nname = 'a'\n";
    for (file, expected) in [
        (format!("{node_a}wieght = 1"), "line 4: nodes[0].wieght: unknown field `wieght`"),
        (format!("{node_a}weight = -1"), "line 4: nodes[0].weight: invalid value"),
        (
            format!("{node_a}weight = 0"),
            r#"nodes[0]: node "a" has weight 0; it must be at least 1, and `drained`"#,
        ),
        (format!("{node_a}weight = 4000000000"), "ring: the ring would have 640000000000 points"),
        (format!("{node_a}{node_a}"), r#"nodes[1]: duplicate node name "a""#),
        (format!("{node_a}[[nodes]]\nweight = 1"), "nodes[1]: a node needs a `name` or an `addr`"),
        (
            format!("{node_a}stage = 'joining'"),
            r#"nodes[0]: node "a" has a `stage`, but there is no migration"#,
        ),
        (format!("{node_a}stage = 'soon'"), r#"line 4: nodes[0].stage: unknown stage "soon""#),
        (
            format!("{node_a}pins = [1]"),
            r#"nodes[0]: node "a" has `pins`, but is in no ring of partitions"#,
        ),
        (format!("[migration]{node_a}stage = 'leaving'"), "nodes: every node is leaving"),
        (format!("[migration]{node_a}stage = 'joining'"), "nodes: every node is joining"),
        (
            format!("[migration]\npercent = 101{node_a}"),
            "line 2: migration.percent: percent 101 is not from 0 to 100",
        ),
        (
            format!("[migration]\nto = {{ kind = 'partitions', partitions = 0 }}{node_a}"),
            "migration.to: partitions is 0",
        ),
        (
            format!("[ring]\npoint_multiple = 16{node_a}"),
            r#"line 1: ring: `point_multiple` is for kind "v2", "v3" or "smooth", not "v1""#,
        ),
        (
            format!("[ring]\npartitions = 16{node_a}"),
            r#"line 1: ring: `partitions` is for kind "partitions""#,
        ),
        (format!("[ring]\nkind = 'v4'{node_a}"), r#"line 1: ring: unknown kind "v4""#),
        (
            format!("[ring]\nkey_hash = 'murmur'{node_a}"),
            r#"line 1: ring: unknown key_hash "murmur""#,
        ),
        (
            format!("[ring]\nhash_tag = '{{'{node_a}"),
            "line 1: ring: `hash_tag` \"{\" is not two bytes",
        ),
        (format!("[ring]\nclient = 'twemproxy'{node_a}"), "line 1: ring: `client` is for kind"),
        (
            format!("[migration]\nsites = ['ams']\nsite_percent = {{ lhr = 5 }}{node_a}"),
            r#"migration.site_percent: site "lhr" is not in `sites`"#,
        ),
        (
            format!("[migration]\nsite_percent = {{ lhr = 5, LHR = 6 }}{node_a}"),
            r#"migration.site_percent: site "lhr" is there twice"#,
        ),
        (format!("{node_a}\"\\u001b[2J\" = 1"), r"line 4: nodes[0].\u{1b}[2J: unknown field"),
        (format!("{node_a}zone = 'x"), "line 4: invalid literal string"),
        ("nodes = []".into(), "nodes: there are no nodes"),
        (String::new(), "line 1: missing field `nodes`"),
        (" ".repeat(MAX_FILE_BYTES + 1), "the file is over the limit of 33554432 bytes"),
    ] {
        let error = Fleet::parse(&file, Format::Toml)
            .and_then(|fleet| fleet.apply(&serving_router))
            .unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
    assert!(std::sync::Arc::ptr_eq(&before, &serving_router.snapshot()));
}

#[test]
fn json_errors_have_a_field_and_a_line() {
    let get_parse_error = |json: &[u8]| Fleet::parse(json, Format::Json).unwrap_err().to_string();
    assert!(
        get_parse_error(b"{\"nodes\": [\n{\"weight\": \"1\"}]}")
            .starts_with("line 2: nodes[0].weight: invalid type")
    );
    assert_eq!(get_parse_error(b"{\"nodes\": [],}"), "line 1: trailing comma");
    assert_eq!(get_parse_error(b"{\"nodes\": []}\n\nx"), "line 3: trailing characters");
    assert_eq!(
        get_parse_error(b"\xFF\xFE{\0"),
        "line 1: the file is not UTF-8; save it in that encoding"
    );
}

#[cfg(not(feature = "v2"))]
#[test]
fn v2_without_its_feature_is_refused() {
    let error = parse_router("ring = { kind = 'v2' }\nnodes = [{ name = 'a' }]").unwrap_err();
    assert!(error.to_string().contains("`v2` feature"), "{error}");
}

#[test]
fn labels_and_keywords_ignore_case_but_names_do_not() {
    let file = "ring = { kind = 'rendezvous' }
        migration = { percent = 5, sites = ['ams'] }
        nodes = [{ name = '1', capabilities = ['eu'], zone = 'zürich' }, \
            { name = 'NAME', stage = 'joining' }]";
    let get_fingerprint = |file: &str| parse_router(file).unwrap().snapshot().fingerprint();
    let words = ["rendezvous", "ams", "eu", "zürich", "joining"];
    let uppercase_file =
        words.iter().fold(file.to_owned(), |file, word| file.replace(word, &word.to_uppercase()));
    assert_eq!(
        get_fingerprint(&format!("\u{FEFF}{}", uppercase_file.replace('\n', "\r\n\r\n"))),
        get_fingerprint(file)
    );
    for (from, to) in [
        ("NAME", "name"),
        ("eu", "us"),
        ("zürich", "bern"),
        ("zone", "host"),
        ("5", "6"),
        ("ams", "lhr"),
        ("joining", "leaving"),
    ] {
        assert_ne!(get_fingerprint(&file.replace(from, to)), get_fingerprint(file), "{from}");
    }
}

#[test]
fn an_addr_alone_is_hashed_as_a_socket_address_and_parsed_as_the_payload() {
    let parse_fleet = |node| Fleet::parse(format!("nodes = [{{ {node} }}]"), Format::Toml).unwrap();
    let addr: SocketAddr = "[::1]:80".parse().unwrap();
    for (text, node) in
        [("addr = '[::1]:80'", Node::from_addr(addr)), ("name = '[::1]:80'", Node::new("[::1]:80"))]
    {
        let snapshot = parse_fleet(text).router::<SocketAddr>(None).unwrap().snapshot();
        assert_eq!(
            snapshot.current().fingerprint(),
            Ring::new(Kind::V1, [node]).unwrap().fingerprint()
        );
        assert_eq!(*snapshot.current().nodes()[0].payload(), addr);
    }
    let error = parse_fleet("name = 'a'").router::<SocketAddr>(None).unwrap_err();
    assert_eq!(error.to_string(), r#"nodes[0]: node "a": addr "a": invalid socket address syntax"#);
}

#[test]
fn applying_does_only_the_work_needed_and_reports_what_changed() {
    let format_file = |header: &str, last_node: &str| {
        let fixed_nodes: String =
            (0..8).map(|number| format!("{{ name = 'n{number}' }}, ")).collect();
        format!("{header}\nnodes = [{fixed_nodes}{last_node}]")
    };
    let format_migration =
        |percent| format!("migration = {{ to = {{ kind = 'partitions' }}, percent = {percent} }}");
    let serving_router = parse_router(&format_file("", "")).unwrap();
    serving_router.snapshot().current().nodes()[0].drain();
    for (header, last_node, expected) in [
        ("", "", "no change"),
        ("", "{ name = 'x' }", "nodes added: 1 (tables merged)"),
        ("", "{ name = 'x', weight = 2 }", "nodes changed: 1 (tables merged)"),
        ("", "{ name = 'x', weight = 2, addr = 'y' }", "nodes changed: 1 (tables reused)"),
        (
            "",
            "{ name = 'x', weight = 2, capabilities = ['eu'] }",
            "nodes changed: 1 (tables reused)",
        ),
        ("", "", "nodes removed: 1 (tables merged)"),
        (&format_migration(0), "", "rings changed, dial changed (tables built)"),
        (&format_migration(100), "", "dial changed (tables reused)"),
        ("ring = { kind = 'partitions' }", "", "rings changed, dial changed (tables reused)"),
    ] {
        let applied = Fleet::parse(format_file(header, last_node), Format::Toml)
            .unwrap()
            .apply(&serving_router)
            .unwrap();
        assert_eq!(applied.to_string(), expected);
    }
    assert_eq!(serving_router.snapshot().current().nodes()[0].health(), Health::Drained);
}

#[test]
fn a_fleet_can_be_part_of_another_configuration() {
    #[derive(serde::Deserialize)]
    struct Settings {
        caches: Fleet,
    }
    let toml = "[caches]\nmigration = { percent = 100, sites = ['ams'] }\nnodes = [{ name = 'a' }]";
    let fleet = toml::from_str::<Settings>(toml).unwrap().caches;
    let get_side_at_site = |site| fleet.router::<String>(site).unwrap().route("a").side();
    assert_eq!(
        [Some("AMS"), Some("lhr"), None].map(get_side_at_site),
        [Side::Next, Side::Current, Side::Current]
    );
    assert_eq!(fleet.migration.unwrap().percent, to_percent(100.0));
}

#[test]
fn a_payload_lives_as_long_as_its_name_and_address() {
    let serving_router = Router::new(Ring::new(Kind::V1, []).unwrap());
    let mut created_payloads = Vec::new();
    let mut apply_file = |header: &str, node_b_fields: &str| {
        let fleet = Fleet::parse(
            format!("{header}\nnodes = [{{ name = 'a' }}, {{ name = 'b', {node_b_fields} }}]"),
            Format::Toml,
        );
        let create_payload = |spec: &compact_ketama::config::NodeSpec, old: Option<&String>| {
            created_payloads.push(format!("{} after {old:?}", spec.addr()));
            Ok::<_, String>(spec.addr().to_owned())
        };
        fleet.unwrap().apply_with(&serving_router, create_payload).unwrap();
        serving_router.snapshot()
    };
    let first_snapshot = apply_file("", "addr = 'x'");
    assert!(std::sync::Arc::ptr_eq(&first_snapshot, &apply_file("", "addr = 'x'")));
    report_probes(first_snapshot.current().node("b").unwrap(), false);
    let get_health = |snapshot: std::sync::Arc<compact_ketama::Snapshot<_>>| {
        snapshot.current().nodes()[1].health()
    };
    assert_eq!(
        get_health(apply_file("migration = { percent = 5 }", "addr = 'x', weight = 2")),
        Health::Ejected
    );
    assert_eq!(get_health(apply_file("", "addr = 'y'")), Health::Up);
    assert_eq!(created_payloads, ["a after None", "x after None", "y after Some(\"x\")"]);
}

#[test]
fn a_drain_and_a_sites_own_percentage_route_and_change_the_fingerprint() {
    let create_router = |dial: &str, node_a_fields: &str| {
        parse_router(&format!(
            "migration = {{ {dial} }}\nnodes = [{{ name = 'a'{node_a_fields} }}, {{ name = 'b' }}]"
        ))
        .unwrap()
    };
    let routers = [
        create_router("", ""),
        create_router("", ", drained = true"),
        create_router("site_percent = { AMS = 100 }", ""),
    ];
    let [plain_snapshot, drained_snapshot, site_override_snapshot] =
        routers.each_ref().map(|router| router.snapshot());
    assert_ne!(plain_snapshot.fingerprint(), drained_snapshot.fingerprint());
    assert_ne!(plain_snapshot.fingerprint(), site_override_snapshot.fingerprint());
    assert_eq!(
        plain_snapshot.fingerprint(),
        create_router("site_percent = {}", ", drained = false").snapshot().fingerprint()
    );
    assert!(
        generate_keys(100).all(|key| drained_snapshot.route(&key).owner().unwrap().name() == "b")
    );
    assert_eq!(site_override_snapshot.route("a").side(), Side::Next);
}

#[cfg(feature = "v3")]
#[test]
fn switching_to_v3_at_the_same_multiple_merges_tables_and_moves_no_key() {
    let format_file = |kind| {
        format!("ring = {{ kind = '{kind}' }}\nnodes = [{{ name = 'a' }}, {{ name = 'b' }}]")
    };
    let serving_router = parse_router(&format_file("v1")).unwrap();
    let before = serving_router.snapshot();
    let applied =
        Fleet::parse(format_file("v3"), Format::Toml).unwrap().apply(&serving_router).unwrap();
    assert!(applied.to_string().ends_with("(tables merged)"));
    assert_eq!(serving_router.snapshot().fingerprint(), before.fingerprint());
    let is_unmoved = |key: String| {
        serving_router.route(&key).owner().unwrap().id() == before.route(&key).owner().unwrap().id()
    };
    assert!(generate_keys(2000).all(is_unmoved));
}

#[test]
fn instances_on_one_machine_share_a_host() {
    let count_hosts = |nodes: &str| {
        let serving_router = parse_router(&format!("nodes = [{nodes}]")).unwrap();
        let route = serving_router.route("key");
        let replicas = route.walk().replicas(9).spread(compact_ketama::Spread::Host).best_effort();
        replicas.shortfall().unwrap().qualified()
    };
    let count_pair_hosts = |node_a_fields: &str, node_b_fields: &str| {
        count_hosts(&format!(
            "{{ name = 'a', {node_a_fields} }}, {{ name = 'b', {node_b_fields} }}"
        ))
    };
    assert_eq!(count_pair_hosts("addr = '10.0.0.1:1'", "addr = '10.0.0.2:1'"), 2);
    assert_eq!(count_pair_hosts("addr = '10.0.0.1:1'", "addr = '[::ffff:10.0.0.1]:2'"), 1);
    assert_eq!(count_pair_hosts("addr = 'DB.example.:1'", "addr = 'db.example:2'"), 1);
    assert_eq!(count_pair_hosts("addr = '127.0.0.1:1'", "addr = 'unix:/run/b'"), 1);
    assert_eq!(
        count_pair_hosts("addr = '10.0.0.1:1', host = 'x'", "addr = '10.0.0.1:2', host = 'y'"),
        2
    );
    // Nodes whose names share a host count as one host whatever their addresses, so that the
    // replicas of such a fleet do not move.
    assert_eq!(count_hosts("{ name = 'db:1', addr = 'x:1' }, { name = 'db:2', addr = 'y:1' }"), 1);
}

#[test]
fn a_policy_and_needs_can_be_part_of_a_configuration() {
    use compact_ketama::{Needs, Policy};

    let parse_policy =
        |text| toml::from_str::<Policy>(text).map_err(|error| error.message().to_owned());
    let all_settings =
        "failover = false\nfail_fast = true\nexact_load_factor = 1.5\nwarm_up = '30s'
        ejection_after = 3\nbackoff = ['10ms', '2s']\ntrial_timeout = '1s'";
    let expected =
        (Policy::default().without_failover().failing_fast().with_exact_load_factor(1.5))
            .and_then(|policy| policy.with_warm_up(from_millis(30_000))?.with_ejection_after(3))
            .and_then(|policy| {
                policy
                    .with_backoff(from_millis(10), from_millis(2000))?
                    .with_trial_timeout(from_millis(1000))
            });
    assert_eq!(
        [parse_policy(""), parse_policy(all_settings)],
        [Ok(Policy::default()), Ok(expected.unwrap())]
    );
    assert!(parse_policy("load_factor = 0.5").unwrap_err().contains("from 1 to 1000, got 0.5"));
    assert!(parse_policy("load_facter = 2").unwrap_err().contains("load_facter"));
    assert_eq!(serde_json::from_str::<Needs>(r#"["EU"]"#).unwrap(), Needs::new(["eu"]));
}

#[test]
fn a_version_that_drops_several_serving_nodes_fails_the_removal_check() {
    let format_file = |node_count: u32, header: &str, extra_fields: &str| {
        let format_node = |number| {
            format!("{{ name = 'n{number:02}'{} }},", if number >= 17 { extra_fields } else { "" })
        };
        format!("{header}\nnodes = [{}]", (0..node_count).map(format_node).collect::<String>())
    };
    let check_removals = |serving_router: &Router<String>, node_count| {
        Fleet::parse(format_file(node_count, "", ""), Format::Toml)
            .unwrap()
            .check_removals(&serving_router.snapshot())
    };
    let serving_router = parse_router(&format_file(20, "", "")).unwrap();
    assert!(check_removals(&serving_router, 18).is_ok());
    assert!(
        check_removals(&serving_router, 17)
            .unwrap_err()
            .to_string()
            .contains("3 nodes, with 15% of the weight")
    );
    report_probes(serving_router.snapshot().current().node("n19").unwrap(), false);
    assert!(check_removals(&serving_router, 17).is_ok());

    assert!(
        check_removals(&parse_router(&format_file(18, "", ", weight = 99")).unwrap(), 17).is_ok()
    );
    for planned_removal_fields in [", drained = true", ", stage = 'leaving'", ", stage = 'joining'"]
    {
        assert!(
            check_removals(
                &parse_router(&format_file(20, "migration = {}", planned_removal_fields)).unwrap(),
                17
            )
            .is_ok()
        );
    }
}

#[test]
fn a_cap_is_read_and_is_part_of_the_fingerprint() {
    let parse_fleet = |cap| Fleet::parse(format!("[[nodes]]\nname = 'a'\n{cap}"), Format::Toml);
    let [plain_snapshot, capped_snapshot] = ["", "max_in_flight = 8"]
        .map(|cap| parse_fleet(cap).unwrap().router::<String>(None).unwrap().snapshot());
    assert_eq!(
        [&plain_snapshot, &capped_snapshot]
            .map(|snapshot| snapshot.current().nodes()[0].max_in_flight()),
        [None, Some(8)]
    );
    assert_ne!(plain_snapshot.fingerprint(), capped_snapshot.fingerprint());
    assert!(
        parse_fleet("max_in_flight = 0")
            .unwrap_err()
            .to_string()
            .contains("nodes[0].max_in_flight")
    );
}

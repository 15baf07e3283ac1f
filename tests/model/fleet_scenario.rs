//! Versions of a fleet file, applied in turn to one router, some of them corrupted.

use std::sync::Arc;

use arbitrary::Arbitrary;
use compact_ketama::config::{Fleet, Format, MigrationSpec, NodeSpec, Stage};
use compact_ketama::{Node, Percent, Router};

use super::inputs::{AnyKey, AnyKind, AnyNode, Need, SITES, index_by_name, select_by_bits};
use super::router_scenario::Expected;

/// Keeps a corrupted weight from creating a ring that is too large for the naive model.
const POINT_LIMIT: u32 = 20_000;

#[derive(Arbitrary, Debug)]
pub struct Scenario {
    nodes: [NodeEntry; 8],
    versions: [Version; 5],
    /// Arbitrary bytes that are parsed as a file, in each format.
    text: Vec<u8>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct NodeEntry {
    node: AnyNode,
    /// Bit 0 selects `name` over `addr`, bits 1 and 2 the stage, and bits 3 to 5 a pinned
    /// partition, which applies if bits 6 and 7 are both set.
    options: u8,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Migration {
    to: Option<AnyKind>,
    basis_points: u16,
    site_mask: Option<u8>,
}

#[derive(Arbitrary, Debug)]
struct Version {
    /// Selects the entry of `Scenario::nodes` that `new_entry` replaces.
    edit_index: u8,
    new_entry: NodeEntry,
    ring: AnyKind,
    migration: Option<Migration>,
    is_json: bool,
    has_crlf_and_bom: bool,
    /// An offset, and an ASCII byte to write there. Any other byte truncates the file. The nested
    /// `Option` limits this to one version in four.
    corruption: Option<Option<(u16, u8)>>,
    queries: [(AnyKey, Need); 2],
}

impl Scenario {
    pub fn run(&self) {
        let initial_fleet = Fleet::parse("nodes = [{ name = 'a' }]", Format::Toml).unwrap();
        let router = initial_fleet.router(Some("ams")).unwrap();
        let mut nodes = self.nodes;
        for version in &self.versions {
            nodes[usize::from(version.edit_index % 8)] = version.new_entry;
            let fleet = version.create_fleet(&nodes);
            let (mut text, format) = if version.is_json {
                (serde_json::to_string_pretty(&fleet).unwrap(), Format::Json)
            } else {
                (toml::to_string(&fleet).unwrap(), Format::Toml)
            };
            if version.has_crlf_and_bom {
                text = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
            }
            assert_eq!(Fleet::parse(&text, format).unwrap(), fleet);

            let mut file = text.into_bytes();
            if let Some(Some((offset, byte))) = version.corruption {
                let offset = usize::from(offset) % file.len();
                if byte.is_ascii() { file[offset] = byte } else { file.truncate(offset) }
            }
            check_reload(&router, &file, format, &version.queries);
        }
        for format in [Format::Toml, Format::Json] {
            check_reload(&router, &self.text, format, &self.versions[0].queries);
        }
    }
}

impl Version {
    fn create_fleet(&self, nodes: &[NodeEntry]) -> Fleet {
        let mut fleet = Fleet::default();
        fleet.ring = self.ring.to_kind().into();
        fleet.migration = self.migration.map(|Migration { to, basis_points, site_mask }| {
            let mut spec = MigrationSpec::default();
            spec.to = to.map(|to| to.to_kind().into());
            spec.percent = Percent::new(f64::from(basis_points % 10_001) / 100.0).unwrap();
            spec.sites = site_mask.map(|bits| {
                select_by_bits(bits, SITES).iter().map(|site| site.to_uppercase()).collect()
            });
            if basis_points % 7 == 0 {
                spec.site_percent.insert("Ams".into(), Percent::FULL);
            }
            spec
        });
        for &NodeEntry { node, options } in nodes {
            let node = node.to_node();
            let mut spec = NodeSpec::default();
            let name = Some(node.name().to_owned());
            if fleet.nodes.iter().any(|other| other.name == name || other.addr == name) {
                continue;
            }
            if options & 1 == 1 {
                spec.name = name;
            } else {
                spec.addr = name;
            }
            spec.weight = Some(node.weight());
            spec.drained = node.is_drained();
            spec.capabilities = node.capabilities().map(String::from).collect();
            spec.zone = node.zone().map(String::from);
            spec.host = node.host().map(String::from);
            let stages = [None, None, Some(Stage::Joining), Some(Stage::Leaving)];
            spec.stage =
                stages[usize::from(options >> 1 & 3)].filter(|_| fleet.migration.is_some());
            if fleet.ring.kind.partitions().is_some() && options >> 6 == 0b11 {
                spec.pins.push((options >> 3 & 7).into());
            }
            fleet.nodes.push(spec);
        }
        fleet
    }
}

/// Applies `file` to `router`. A valid file must route as a new router built from it does, and an
/// invalid file must change nothing.
fn check_reload(router: &Router<String>, file: &[u8], format: Format, queries: &[(AnyKey, Need)]) {
    let old_snapshot = router.snapshot();
    let applied = Fleet::parse(file, format).and_then(|mut fleet| {
        fleet.point_limit = Some(POINT_LIMIT);
        let kinds = [Some(fleet.ring), fleet.migration.as_ref().and_then(|spec| spec.to)];
        if kinds.iter().flatten().any(|ring| ring.kind.partitions() > Some(POINT_LIMIT)) {
            // Too many partitions for the naive model, so make the file invalid.
            fleet.nodes.clear();
        }
        let restarted_router = fleet.router::<String>(Some("ams"));
        let applied = fleet.apply(router);
        assert_eq!(applied.as_ref().err(), restarted_router.as_ref().err());
        Ok((applied?, restarted_router?, fleet))
    });
    let (applied, restarted_router, fleet) = match applied {
        Ok(reload) => reload,
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control), "{error:?}");
            assert!(Arc::ptr_eq(&old_snapshot, &router.snapshot()));
            return;
        }
    };

    let fingerprint = router.snapshot().fingerprint();
    assert_eq!(fingerprint, restarted_router.snapshot().fingerprint());
    assert!(!applied.is_empty() || fingerprint == old_snapshot.fingerprint());
    let new_snapshot = router.snapshot();
    assert!(fleet.apply(router).unwrap().is_empty());
    assert!(Arc::ptr_eq(&new_snapshot, &router.snapshot()));
    let expected = create_expected(&fleet);
    for &(key, need) in queries {
        expected.check_route(
            &router.route_needing(key.to_key_hash(), &need.to_needs()),
            key.to_key_hash(),
            need,
        );
    }
}

fn create_expected(fleet: &Fleet) -> Expected {
    let create_node = |spec: &NodeSpec| {
        let node = match (&spec.name, spec.addr.as_ref().map(|addr| (addr, addr.parse()))) {
            (None, Some((_, Ok(addr)))) => Node::from_addr(addr),
            (Some(name), _) | (None, Some((name, _))) => Node::new(name),
            (None, None) => panic!("a node with no name was accepted"),
        };
        node.with_weight(spec.weight.unwrap_or(1))
            .with_capabilities(&spec.capabilities)
            .with_drained(spec.drained)
            .with_pins(spec.pins.clone())
    };
    let get_nodes_except = |stage| {
        index_by_name(fleet.nodes.iter().filter(|spec| spec.stage != Some(stage)).map(create_node))
    };
    let mut expected = Expected {
        kinds: vec![fleet.ring.kind],
        nodes: vec![get_nodes_except(Stage::Joining)],
        ..Expected::default()
    };
    if let Some(spec) = &fleet.migration {
        expected.kinds.push(spec.to.unwrap_or(fleet.ring).kind);
        expected.nodes.push(get_nodes_except(Stage::Leaving));
        expected.percent = spec.percent;
        let site_entry =
            spec.site_percent.iter().find(|(site, _)| site.trim().eq_ignore_ascii_case("ams"));
        expected.site_percent = site_entry.map(|(_, &percent)| percent);
        let is_listed =
            |sites: &Vec<String>| sites.iter().any(|site| site.trim().eq_ignore_ascii_case("ams"));
        expected.applies_here = spec.sites.as_ref().is_none_or(is_listed);
    }
    expected
}

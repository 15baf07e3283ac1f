//! Checks a ring's updates, classes, replicas and analysis against the model.

use arbitrary::Arbitrary;
use compact_ketama::analysis::{Balance, Copies, Diff, moved_copies};
use compact_ketama::{KeyHash, Kind, Member, Node, Ring, Spread};

use super::inputs::{AnyChange, AnyKey, AnyKind, AnyNode, Need, apply_changes, index_by_name};
use super::order::{Model, list_names, split_host_and_port};

#[derive(Arbitrary, Debug)]
pub struct Scenario {
    kind: AnyKind,
    nodes: [Option<AnyNode>; 24],
    steps: [Step; 6],
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Step {
    first_change: AnyChange,
    second_change: Option<AnyChange>,
    query: Query,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
struct Query {
    key: AnyKey,
    need: Need,
    replica_count: u8,
    /// Bits 0 and 1 select the spread. The three higher pairs, when both bits are set, enable
    /// `among`, `such_that` and skipping the first node.
    rules: u8,
}

impl Scenario {
    pub fn run(&self) {
        let kind = self.kind.to_kind();
        let mut nodes = index_by_name(self.nodes.iter().flatten().map(|node| node.to_node()));
        let mut ring = Ring::new(kind, nodes.values().cloned()).unwrap();
        for &Step { first_change, second_change, query } in &self.steps {
            let changes: Vec<_> = [first_change].into_iter().chain(second_change).collect();
            let updated_ring = ring.update(changes.iter().map(|change| change.to_change()));
            let expected = apply_changes(&changes, vec![nodes.clone()]);
            assert_eq!(updated_ring.is_ok(), expected.is_some());
            let old_ring = ring.clone();
            if let (Ok(updated_ring), Some(mut expected)) = (updated_ring, expected) {
                ring = updated_ring;
                nodes = expected.remove(0);
            }

            let rebuilt_ring = Ring::new(kind, nodes.values().rev().cloned()).unwrap();
            assert_eq!(ring.fingerprint(), rebuilt_ring.fingerprint());
            assert_eq!(ring.memory_usage(), rebuilt_ring.memory_usage());
            assert_eq!(
                index_by_name(ring.nodes().iter().map(|member| member.node().clone())),
                nodes
            );

            let iter_eligible =
                || nodes.values().filter(|node| query.need.is_served_by(node)).cloned();
            let model = Model::new(kind, iter_eligible());
            query.check_order(&ring, &model);
            query.check_replicas(&ring, &model);
            query.check_analysis(&old_ring, &ring, &Ring::new(kind, iter_eligible()).unwrap());
            let empty_ring = Ring::new(kind, []).unwrap();
            query.check_order(&empty_ring, &Model::new(kind, []));
            query.check_replicas(&empty_ring, &Model::new(kind, []));
        }
    }
}

impl Query {
    fn get_spread(self) -> Option<Spread> {
        [None, Some(Spread::EvenZones), Some(Spread::Zone), Some(Spread::Host)]
            [usize::from(self.rules % 4)]
    }

    fn check_order(self, ring: &Ring, model: &Model) {
        let key = self.key.to_key_hash();
        let class = ring.class(&self.need.to_needs());
        let expected = model.list_names(key);
        assert_eq!(class.owner(key).map(|node| node.name()), expected.first().copied());
        assert_eq!(list_names(class.walk(key)), expected);
        assert_eq!(class.nodes().filter(|node| !node.is_drained()).count(), expected.len());
        let batch: Vec<_> = class.owner_of_each([key; 3]).flatten().collect();
        assert_eq!(list_names(batch), expected.first().map_or(vec![], |&name| vec![name; 3]));
    }

    fn check_replicas(self, ring: &Ring, model: &Model) {
        let key = self.key.to_key_hash();
        let replica_count = usize::from(self.replica_count % 7);
        let spread = self.get_spread();
        let [has_among, has_such_that, skips_first] =
            [2, 4, 6].map(|bit| self.rules >> bit & 3 == 3);
        let is_allowed = |node: &Node| !has_among || node.weight() != 2;
        // The result depends on `chosen_count`, so a rejected node can be accepted later.
        let is_compatible = |chosen_count: usize, node: &Node| {
            !has_such_that || node.name().len() % 2 == chosen_count % 2
        };

        let mut remaining_nodes: Vec<_> = model
            .get_order(key)
            .into_iter()
            .skip(skips_first.into())
            .filter(|node| is_allowed(node))
            .collect();
        let mut expected: Vec<&Node> = Vec::new();
        // `EvenZones` allows one more replica per zone in each round.
        let round_count = if spread == Some(Spread::EvenZones) { replica_count } else { 1 };
        for round in 1..=round_count {
            while expected.len() < replica_count
                && let Some(index) = remaining_nodes.iter().position(|node| {
                    let is_within_domain_limit = |spread| {
                        expected
                            .iter()
                            .filter(|other| {
                                get_failure_domain(other, spread)
                                    == get_failure_domain(node, spread)
                            })
                            .count()
                            < round
                    };
                    spread.is_none_or(is_within_domain_limit) && is_compatible(expected.len(), node)
                })
            {
                expected.push(remaining_nodes.remove(index));
            }
        }
        let qualified_count = expected.len();
        let expected: Vec<_> = expected
            .into_iter()
            .chain(remaining_nodes)
            .take(replica_count)
            .map(Node::name)
            .collect();

        let among = |node: &Member| is_allowed(node);
        let such_that = |chosen: &[&Member], node: &Member| is_compatible(chosen.len(), node);
        let create_request = || {
            let mut walk = ring.class(&self.need.to_needs()).walk(key);
            if skips_first {
                walk.next();
            }
            let mut request = walk.replicas(replica_count);
            if let Some(spread) = spread {
                request = request.spread(spread);
            }
            if has_among {
                request = request.among(&among).among(&|_| true);
            }
            if has_such_that {
                request = request.such_that(&such_that);
            }
            request
        };
        let replica_set = create_request().best_effort();
        assert_eq!(list_names(replica_set.iter().copied()), expected);
        let shortfall =
            replica_set.shortfall().map(|shortfall| (shortfall.qualified(), shortfall.requested()));
        assert_eq!(
            shortfall,
            (qualified_count < replica_count).then_some((qualified_count, replica_count))
        );
        let strict_result =
            create_request().strict().map(|replica_set| list_names(replica_set.iter().copied()));
        assert_eq!(strict_result, replica_set.shortfall().map_or(Ok(expected), Err));
    }

    /// `dedicated_ring` has only the eligible nodes of `ring`, so both must give the same results.
    fn check_analysis(self, old_ring: &Ring, ring: &Ring, dedicated_ring: &Ring) {
        let [old_class, class] = [old_ring, ring].map(|ring| ring.class(&self.need.to_needs()));
        let copy_count = usize::from(self.replica_count % 5);
        let mut copies = Copies::new(copy_count);
        if let Some(spread) = self.get_spread() {
            copies = copies.spread(spread);
        }
        if ring.kind() == Kind::Rendezvous || super::order::is_smooth(ring.kind()) {
            // These kinds are analysed by sampling, and their keys do not move in ranges.
            assert_eq!(
                Diff::between_with_sample_limit(200, class, dedicated_ring.into(), copies)
                    .unwrap()
                    .moved,
                0.0
            );
            assert!(moved_copies(old_class, class, copies).is_err());
            return;
        }
        assert_eq!(
            Balance::of_copies(class, copies).unwrap(),
            Balance::of_copies(dedicated_ring, copies).unwrap()
        );
        assert_eq!(Diff::between_copies(class, dedicated_ring, copies).unwrap().moved, 0.0);

        let get_holders = |key: KeyHash| {
            [old_class, class].map(|class| {
                let mut request = class.walk(key).replicas(copy_count);
                if let Some(spread) = self.get_spread() {
                    request = request.spread(spread);
                }
                list_names(request.best_effort().iter().copied())
            })
        };
        let subtract = |names: &[&'_ str], others: &[&str]| -> Vec<String> {
            names.iter().filter(|name| !others.contains(name)).map(|&name| name.into()).collect()
        };
        let has_moved = |key| {
            let [old, new] = get_holders(key);
            old.len() != new.len() || !subtract(&old, &new).is_empty()
        };
        // Check both ends of every moved range, and both ends of the gap before it.
        let key = self.key.to_key_hash();
        let mut moved_hash_count = 0.0;
        let mut covers_key = false;
        let mut gap_start = 0;
        for range in moved_copies(old_class, class, copies).unwrap() {
            let first_hash = *range.hashes.start();
            let last_hash = *range.hashes.end();
            for [old, new] in [first_hash, last_hash].map(get_holders) {
                assert_eq!(list_names(range.holders.iter().copied()), old);
                assert_eq!(list_names(range.gaining.iter().copied()), subtract(&new, &old));
                assert_eq!(list_names(range.losing.iter().copied()), subtract(&old, &new));
            }
            assert_eq!(range.partition, ring.partition(last_hash));
            assert!(
                gap_start == first_hash.0
                    || !has_moved(KeyHash::from_crc32(gap_start))
                        && !has_moved(KeyHash::from_crc32(first_hash.0 - 1))
            );
            moved_hash_count += f64::from(last_hash.0 - first_hash.0) + 1.0;
            covers_key |= range.hashes.contains(&key);
            gap_start = last_hash.0.wrapping_add(1);
        }
        assert_eq!(
            moved_hash_count / 2f64.powi(32),
            Diff::between_copies(old_class, class, copies).unwrap().moved
        );
        assert_eq!(covers_key, has_moved(key));
    }
}

fn get_failure_domain(node: &Node, spread: Spread) -> Option<String> {
    match (spread, node.host()) {
        (Spread::Zone | Spread::EvenZones, _) => node.zone().map(String::from),
        (Spread::Host, Some(host)) => Some(host.into()),
        _ if node.name().to_lowercase().starts_with("unix:") => Some("localhost".into()),
        _ if node.name().contains("::1") => Some("localhost".into()),
        _ => Some(split_host_and_port(node).0.to_lowercase().replace(['[', ']'], "")),
    }
}

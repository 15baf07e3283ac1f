//! Key hashes, keys in parts, and numbers.

use std::collections::HashSet;

use compact_ketama::analysis::Diff;
use compact_ketama::{KeyHash, KeyHasher, Kind, Policy, Ring, Router, Side, Unavailable};

use crate::model::order::{is_on_next, list_names};
use crate::support::*;

const HASHERS: [KeyHasher; 4] =
    [KeyHasher::CRC32, KeyHasher::XXH3, KeyHasher::MD5, KeyHasher::FNV1A_64];

#[test]
fn the_empty_key_has_each_functions_published_hash() {
    assert_eq!(HASHERS.map(|hasher| hasher.hash("").0), [0, 0x2D06_8005, 0xD98C_1DD4, 0x8422_2325]);
}

/// Finds three adjacent memory maps and unmaps the outer two, so that an out-of-bounds read faults.
#[test]
fn the_fast_crc_equals_the_safe_one_at_every_length_beside_unmapped_pages() {
    let mut maps: Vec<_> = (0..64).map(|_| memmap2::MmapMut::map_anon(1 << 16).unwrap()).collect();
    maps.sort_by_key(|map| map.as_ptr());
    let are_adjacent = |a: &[u8], b: &[u8]| a.as_ptr_range().end == b.as_ptr();
    let first_index = maps
        .array_windows()
        .position(|[a, b, c]| are_adjacent(a, b) && are_adjacent(b, c))
        .unwrap();
    let mut map = maps.swap_remove(first_index + 1);
    drop(maps);

    fastrand::Rng::with_seed(1).fill(&mut map);
    for len in 0..400 {
        for start in (0..300).chain([4090, map.len() - len]) {
            let key = &map[start..start + len];
            let (head, tail) = key.split_at(start % (len + 1));
            let expected = KeyHash::from_crc32(crc32fast::hash(key));
            assert_eq!(KeyHash::of(key), expected, "{len} at {start}");
            assert_eq!(KeyHasher::CRC32.hash([head, tail]), expected, "{len} at {start}");
        }
    }
}

#[test]
fn a_split_key_hashes_like_the_whole_key_at_every_split_index() {
    let long_key = "é{".repeat(100) + "}x";
    for hasher in HASHERS
        .into_iter()
        .flat_map(|hasher| [hasher, hasher.with_tag(*b"{}"), hasher.with_tag(*b"$$")])
    {
        for key in ["a{b}c{d}", "a{}b}", "}x{", "$a$b$", &long_key].map(str::as_bytes) {
            for split_index in 0..=key.len() {
                let (head, tail) = key.split_at(split_index);
                assert_eq!(hasher.hash([head, b"", tail]), hasher.hash(key), "{hasher}");
            }
        }
    }
    assert_eq!(KeyHasher::MD5.with_tag(*b"$$").hash("x$a$b$").0, KeyHasher::MD5.hash("a").0);
}

#[test]
fn patterned_keys_and_sequential_numbers_fill_a_partition_table() {
    let create_table = |hasher| {
        Ring::new(Kind::Partitions { count: 1024 }.hashed_with(hasher), create_nodes(1)).unwrap()
    };
    let count_used_partitions = |hasher| {
        let table = create_table(hasher);
        let keys = (0..10_000).map(|number| format!("{number:016x}/thumbnail.jpeg"));
        keys.map(|key| table.partition(&key)).collect::<HashSet<_>>().len()
    };
    assert_eq!(count_used_partitions(KeyHasher::CRC32), 512);
    assert!(count_used_partitions(KeyHasher::XXH3) >= 1023);
    let table = create_table(KeyHasher::CRC32);
    let mut key_counts = [0; 1024];
    for id in 0..100_000 {
        key_counts[table.partition(id).unwrap() as usize] += 1;
    }
    assert!(key_counts.iter().all(|count| (55..145).contains(count)));
}

#[test]
fn a_hash_from_another_hasher_gets_no_node_and_a_foreign_hash_error() {
    for hasher in [KeyHasher::XXH3, KeyHasher::CRC32.with_tag(*b"{}")] {
        let ring =
            Ring::new(Kind::Partitions { count: 8 }.hashed_with(hasher), create_nodes(3)).unwrap();
        let matching_hash = hasher.hash("a");
        let foreign_hash = KeyHash::of("a");
        assert_eq!(list_names(ring.walk(matching_hash)), list_names(ring.walk("a")));
        assert!(ring.owner(ring.partition_key(3).unwrap()).is_some());
        assert!(ring.owner(foreign_hash).is_none());
        assert!(ring.walk(foreign_hash).next().is_none());
        assert!(ring.partition(foreign_hash).is_none());
        assert!(ring.owner_of_each([foreign_hash]).all(|owner| owner.is_none()));
        let mut attempts = Router::new(ring).route(foreign_hash).attempts(Policy::default());
        assert_eq!(attempts.acquire(from_millis(0)).err(), Some(Unavailable::ForeignHash));
    }
}

#[test]
fn a_router_migrates_between_key_hashes() {
    let schemes = [KeyHasher::MD5.with_tag(*b"/."), KeyHasher::XXH3]
        .map(|hasher| Kind::V1.hashed_with(hasher));
    let [old, new] = schemes.map(|scheme| Ring::new(scheme, create_nodes(8)).unwrap());
    let router = Router::new(old.clone());
    router.begin(schemes[1], []).unwrap();
    router.set_percent(to_percent(50.0)).unwrap();
    let snapshot = router.snapshot();
    let keys = Vec::from_iter(generate_keys(1000));
    for (key, batch_owner) in keys.iter().zip(snapshot.owner_of_each(&keys)) {
        let route = router.route(key);
        let mut owners = vec![get_owner_name(&old, key), get_owner_name(&new, key)];
        assert_eq!(
            route.side() == Side::Next,
            is_on_next(schemes[0].hasher.hash(key), to_percent(50.0))
        );
        assert_eq!(
            list_names(route.owner().into_iter().chain(batch_owner)),
            [owners[route.side() as usize]; 2]
        );
        owners.dedup();
        assert_eq!(list_names(route.owners()), owners);
        let has_moved = route.side() == Side::Next && owners.len() == 2;
        let expected_previous = if has_moved { vec![owners[0]] } else { vec![] };
        assert_eq!(list_names(route.previous()), expected_previous);
    }
    let diff = Diff::between(&old, &new).unwrap();
    assert!(diff.sampling.is_some());
    assert_ne!(old.fingerprint(), new.fingerprint());
    assert_near(diff.moved, 7.0 / 8.0, 0.01);
}

#[test]
fn a_diff_reports_the_keys_that_a_new_hash_tag_moves() {
    let tagged_ring =
        Ring::new(Kind::V1.hashed_with(KeyHasher::CRC32.with_tag(*b"{}")), create_nodes(4))
            .unwrap();
    assert_near(Diff::between(&create_ring(Kind::V1, 4), &tagged_ring).unwrap().moved, 0.75, 0.01);
}

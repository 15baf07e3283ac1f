//! The benchmark fleets and keys.

use std::net::SocketAddr;
use std::ops::RangeInclusive;

#[derive(Clone, Copy)]
pub struct Fleet {
    pub name: &'static str,
    pub nodes: u32,
    pub weight: u32,
    pub multiple: u32,
}

pub const TINY: Fleet = Fleet { name: "tiny", nodes: 8, weight: 1, multiple: 160 };
pub const SMALL: Fleet = Fleet { name: "small", nodes: 100, weight: 1, multiple: 160 };
pub const LARGE: Fleet = Fleet { name: "large", nodes: 1000, weight: 10, multiple: 160 };
pub const DC: Fleet = Fleet { name: "dc", nodes: 2048, weight: 625, multiple: 16 };
pub const DC_AT_160: Fleet = Fleet { name: "dc at 160", multiple: 160, ..DC };
pub const FLEETS: [Fleet; 4] = [TINY, SMALL, LARGE, DC];

/// An address and a weight.
pub type Server = (SocketAddr, u32);

impl Fleet {
    pub fn servers(self) -> Vec<Server> {
        (0..self.nodes).map(|number| (create_addr(number), self.weight)).collect()
    }

    pub fn points(self) -> u32 {
        self.nodes * self.weight * self.multiple
    }
}

/// The address is only hashed. Nothing connects to it.
pub fn create_addr(number: u32) -> SocketAddr {
    let [_, b, c, d] = number.to_be_bytes();
    SocketAddr::from(([10, b, c, d], 8080))
}

/// Scales the weights to give the same point count at v1's multiple of 160. The rounding error
/// carries over from each server to the next.
pub fn scale_to_v1_multiple(servers: &[Server], multiple: u32) -> Vec<Server> {
    let mut point_count = 0;
    let scale = |&(addr, weight): &Server| {
        let previous_total_weight = point_count / 160;
        point_count += weight * multiple;
        (addr, (point_count / 160 - previous_total_weight).max(1))
    };
    servers.iter().map(scale).collect()
}

/// A million random keys of 24 to 96 bytes.
pub fn generate_default_keys() -> Vec<&'static [u8]> {
    generate_keys(1_000_000, 24..=96)
}

/// The keys are contiguous in memory, so that cache misses on them do not dominate the timing.
pub fn generate_keys(count: usize, lengths: RangeInclusive<usize>) -> Vec<&'static [u8]> {
    let mut rng = fastrand::Rng::with_seed(7);
    let lengths: Vec<_> = (0..count).map(|_| rng.usize(lengths.clone())).collect();
    let text: Vec<_> = (0..lengths.iter().sum()).map(|_| rng.alphanumeric() as u8).collect();
    let mut rest = &*text.leak();
    lengths.into_iter().map(|len| rest.split_off(..len).unwrap()).collect()
}

//! Hashing that gives the same result on every machine and in every release.

use std::fmt;

/// Identifies a routing configuration: processes with equal fingerprints route every key
/// identically.
///
/// It is the same on any machine and for any order of the nodes, and displays as 16 hex digits. It
/// detects accidental differences; it is not a cryptographic hash.
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let here = Ring::new(Kind::V1, ["a", "b"].map(Node::new))?;
/// let there = Ring::new(Kind::V1, ["b", "a"].map(Node::new))?;
/// assert_eq!(here.fingerprint(), there.fingerprint());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fingerprint(pub(crate) u64);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Serializes as the string of 16 hex digits that it displays as.
#[cfg(feature = "serde")]
impl serde::Serialize for Fingerprint {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A bijection that lets every input bit affect every output bit (SplitMix64's step).
#[inline]
pub(crate) const fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

/// An incremental hash of integers and strings.
#[derive(Clone, Copy, Default)]
pub(crate) struct Digest(pub(crate) u64);

impl Digest {
    pub(crate) fn add_number(self, number: impl Into<u64>) -> Self {
        Self(mix(self.0 ^ number.into()))
    }

    pub(crate) fn add_text(self, text: &str) -> Self {
        self.add_mapped_bytes(text, |byte| byte)
    }

    pub(crate) fn add_lowercase_text(self, text: &str) -> Self {
        self.add_mapped_bytes(text, |byte| byte.to_ascii_lowercase())
    }

    /// Adds the length of `text`, and then its bytes after `map_byte`, eight at a time.
    fn add_mapped_bytes(self, text: &str, map_byte: impl Fn(u8) -> u8) -> Self {
        let start = self.add_number(text.len() as u64);
        text.as_bytes().chunks(8).fold(start, |digest, chunk| {
            digest.add_number(
                chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(map_byte(byte))),
            )
        })
    }

    pub(crate) fn add_texts<'a>(self, texts: impl ExactSizeIterator<Item = &'a str>) -> Self {
        let start = self.add_number(texts.len() as u64);
        texts.fold(start, Self::add_text)
    }
}

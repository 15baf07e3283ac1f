//! The hash functions for keys.

use std::{fmt, ops::Range};

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

#[cfg(target_arch = "x86_64")]
use super::clmul::crc32;
#[cfg(not(target_arch = "x86_64"))]
use super::polynomial::crc32_portable as crc32;
use crate::digest::Digest;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum HashFunction {
    #[default]
    Crc32,
    Xxh3,
    Md5,
    Fnv1a64,
}

/// How a ring turns a key into a hash: a function, and optionally a hash tag.
///
/// Give one to a ring with [`Kind::hashed_with`](crate::Kind::hashed_with).
///
/// ```
/// use compact_ketama::KeyHasher;
///
/// let hasher = KeyHasher::XXH3.with_tag(*b"{}");
/// assert_eq!(hasher.hash("{user7}:cart"), hasher.hash("{user7}:orders"));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyHasher {
    function: HashFunction,
    tag: Option<[u8; 2]>,
}

impl KeyHasher {
    /// CRC-32, as nginx uses. It is linear, so the hashes of keys that follow a pattern can
    /// cluster.
    pub const CRC32: Self = Self { function: HashFunction::Crc32, tag: None };
    /// The top 32 bits of XXH3-64, with seed 0. Choose it unless you must match another program.
    pub const XXH3: Self = Self { function: HashFunction::Xxh3, tag: None };
    /// The first little-endian word of the MD5 digest, as memcached's clients use.
    pub const MD5: Self = Self { function: HashFunction::Md5, tag: None };
    /// What twemproxy calls `fnv1a_64`, as it runs on x86. It is computed in 32 bits.
    pub const FNV1A_64: Self = Self { function: HashFunction::Fnv1a64, tag: None };

    /// Hashes only a key's tag, so that related keys share a node.
    ///
    /// The tag lies between the first `open` byte and the first `close` byte after it. A key with
    /// no tag, or an empty one, is hashed whole. That is the rule of Redis Cluster and twemproxy.
    #[must_use]
    pub const fn with_tag(self, [open, close]: [u8; 2]) -> Self {
        Self { tag: Some([open, close]), ..self }
    }

    /// The opening and closing delimiters of the hash tag, if one is set.
    pub fn tag(self) -> Option<[u8; 2]> {
        self.tag
    }

    /// The function's name in a fleet file.
    pub(crate) fn name(self) -> &'static str {
        match self.function {
            HashFunction::Crc32 => "crc32",
            HashFunction::Xxh3 => "xxh3",
            HashFunction::Md5 => "md5",
            HashFunction::Fnv1a64 => "fnv1a_64",
        }
    }

    /// Adds this hasher to `digest`. Untagged CRC-32 adds nothing, so that fingerprints from before
    /// the hasher was configurable stay valid.
    pub(crate) fn digest(self, digest: Digest) -> Digest {
        if self == Self::CRC32 {
            return digest;
        }
        self.tag
            .iter()
            .flatten()
            .fold(digest.add_text(self.name()), |digest, &byte| digest.add_number(byte))
    }

    #[inline(always)]
    pub(super) fn hash_bytes(self, key: &[u8]) -> u32 {
        if self == Self::CRC32 { crc32(0, key) } else { self.hash_bytes_general(key) }
    }

    /// Not inlined, so that a lookup is small enough to inline.
    #[inline(never)]
    fn hash_bytes_general(self, key: &[u8]) -> u32 {
        let key = self.find_tag(key.iter()).map_or(key, |tag| &key[tag]);
        match self.function {
            HashFunction::Crc32 => crc32(0, key),
            HashFunction::Xxh3 => (xxh3_64(key) >> 32) as u32,
            HashFunction::Md5 | HashFunction::Fnv1a64 => self.hash_stream([key].into_iter()),
        }
    }

    /// Returns the hash of the concatenation of `parts`.
    #[inline(always)]
    pub(super) fn hash_parts<'a>(self, parts: impl Iterator<Item = &'a [u8]> + Clone) -> u32 {
        if self == Self::CRC32 { parts.fold(0, crc32) } else { self.hash_parts_general(parts) }
    }

    #[inline(never)]
    fn hash_parts_general<'a>(self, parts: impl Iterator<Item = &'a [u8]> + Clone) -> u32 {
        let hashed_range = self.find_tag(parts.clone().flatten()).unwrap_or(0..usize::MAX);
        let mut offset = 0;
        self.hash_stream(parts.map(|part| {
            let [start, end] = [hashed_range.start, hashed_range.end]
                .map(|bound| bound.saturating_sub(offset).min(part.len()));
            offset += part.len();
            &part[start..end]
        }))
    }

    /// Hashes the concatenation of `parts`, ignoring the hash tag.
    #[inline]
    fn hash_stream<'a>(self, parts: impl Iterator<Item = &'a [u8]>) -> u32 {
        match self.function {
            HashFunction::Crc32 => parts.fold(0, crc32),
            HashFunction::Xxh3 => {
                let mut xxh3 = Xxh3Default::new();
                parts.for_each(|part| xxh3.update(part));
                (xxh3.digest() >> 32) as u32
            }
            HashFunction::Md5 => {
                let mut md5 = md5::Context::new();
                parts.for_each(|part| md5.consume(part));
                u32::from_le_bytes(md5.finalize().as_chunks().0[0])
            }
            // No FNV crate matches twemproxy, which truncates the constants to 32 bits and
            // sign-extends bytes.
            HashFunction::Fnv1a64 => parts.flatten().fold(0x8422_2325, |hash: u32, &byte| {
                (hash ^ byte as i8 as u32).wrapping_mul(0x1B3)
            }),
        }
    }

    /// Returns the byte range of the key's hash tag, or `None` if it is absent or empty.
    #[inline]
    fn find_tag<'a>(self, mut bytes: impl Iterator<Item = &'a u8>) -> Option<Range<usize>> {
        let [open, close] = self.tag?;
        let start = bytes.position(|&byte| byte == open)? + 1;
        let len = bytes.position(|&byte| byte == close)?;
        (len > 0).then_some(start..start + len)
    }
}

impl fmt::Display for KeyHasher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.tag.iter().try_for_each(|tag| write!(f, " of the tag in {}", tag.escape_ascii()))
    }
}

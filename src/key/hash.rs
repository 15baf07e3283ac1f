//! A key's hash, tagged with the hasher that computed it.

use super::hasher::KeyHasher;

/// A key's hash, for when you use a key many times or work with ranges of hashes.
///
/// A `KeyHash` records its [`KeyHasher`]. A ring with another hasher returns no node for it, and
/// [`Attempts`](crate::Attempts) reports the reason.
///
/// ```
/// use compact_ketama::{KeyHash, KeyHasher, Kind, Node, Ring};
///
/// assert_eq!(KeyHash::of("123456789"), KeyHash::from_crc32(0xCBF4_3926));
///
/// let ring = Ring::new(Kind::V1.hashed_with(KeyHasher::XXH3), [Node::new("a")])?;
/// assert!(ring.owner(KeyHasher::XXH3.hash("/logo.png")).is_some());
/// assert!(ring.owner(KeyHash::of("/logo.png")).is_none());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyHash(pub u32, KeyHasher);

impl KeyHash {
    /// The CRC-32 of the whole key, as in nginx.
    #[inline]
    pub fn of(key: impl AsRef<[u8]>) -> Self {
        KeyHasher::CRC32.hash(&key)
    }

    /// The CRC-32 of the key's `{tag}`, for tagged keys on a ring that has no tag of its own.
    ///
    /// ```
    /// use compact_ketama::KeyHash;
    ///
    /// assert_eq!(KeyHash::of_tag("{user7}.cart"), KeyHash::of("user7"));
    /// assert_eq!(KeyHash::of_tag("{}.cart"), KeyHash::of("{}.cart"));
    /// ```
    #[inline]
    pub fn of_tag(key: impl AsRef<[u8]>) -> Self {
        Self(KeyHasher::CRC32.with_tag(*b"{}").hash_bytes(key.as_ref()), KeyHasher::CRC32)
    }

    /// A CRC-32 that you have already computed.
    ///
    /// Do not pass an ID, because adjacent hashes go to the same node. Route the ID as a `u64`
    /// instead.
    #[inline]
    pub const fn from_crc32(crc: u32) -> Self {
        Self(crc, KeyHasher::CRC32)
    }

    #[inline(always)]
    pub(crate) const fn new(hash: u32, hasher: KeyHasher) -> Self {
        Self(hash, hasher)
    }

    /// Returns the hash, or `None` if a hasher other than `hasher` computed it.
    #[inline(always)]
    pub(super) fn get_if_hashed_by(self, hasher: KeyHasher) -> Option<u32> {
        (self.1 == hasher).then_some(self.0)
    }
}

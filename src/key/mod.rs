//! Keys, and their hashes.

#[cfg(target_arch = "x86_64")]
mod clmul;
mod hash;
pub(crate) mod hasher;
pub(crate) mod polynomial;

pub use hash::KeyHash;
use hasher::KeyHasher;
use sealed::Sealed;

use crate::digest::mix;

/// A value that can be routed. Each ring hashes it with its own [`KeyHasher`].
///
/// | Key | Hashed as |
/// |---|---|
/// | `&str`, `&[u8]`, or a reference to any `AsRef<[u8]>` | Its bytes. |
/// | An array of those | Its parts one after another, with no copy made. |
/// | `u64` | Its bits, mixed so that sequential IDs spread. `7` and `"7"` hash differently. |
/// | [`KeyHash`] | Its value, which is not hashed again. |
///
/// ```
/// use compact_ketama::{Kind, Node, Ring};
///
/// let ring = Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?;
/// let whole = ring.owner("example.com/logo.png").unwrap();
/// assert_eq!(ring.owner(["example.com", "/logo.png"]).unwrap().name(), whole.name());
/// assert!(ring.owner(1_000_001).is_some());
/// # Ok::<(), compact_ketama::BuildError>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a key",
    label = "pass a reference, such as `&key`",
    note = "a key is a reference to text or bytes, an array of those, a `u64` or a `KeyHash`"
)]
pub trait Key: Sealed {}

#[diagnostic::do_not_recommend]
impl<K: Sealed> Key for K {}

impl KeyHasher {
    /// Hashes `key`, so that the hash can be reused. A [`KeyHash`] is returned unchanged.
    #[inline]
    pub fn hash(self, key: impl Key) -> KeyHash {
        key.to_key_hash(self)
    }
}

mod sealed {
    use super::{KeyHash, KeyHasher};

    pub trait Sealed {
        fn to_key_hash(&self, hasher: KeyHasher) -> KeyHash;

        /// Returns the key's 32-bit hash, or `None` if the key is a [`KeyHash`] from a different
        /// hasher.
        #[inline(always)]
        fn position(&self, hasher: KeyHasher) -> Option<u32> {
            Some(self.to_key_hash(hasher).0)
        }
    }
}

impl<K: AsRef<[u8]> + ?Sized> Sealed for &K {
    #[inline(always)]
    fn to_key_hash(&self, hasher: KeyHasher) -> KeyHash {
        KeyHash::new(hasher.hash_bytes(self.as_ref()), hasher)
    }
}

impl<K: AsRef<[u8]>, const PART_COUNT: usize> Sealed for [K; PART_COUNT] {
    #[inline]
    fn to_key_hash(&self, hasher: KeyHasher) -> KeyHash {
        KeyHash::new(hasher.hash_parts(self.iter().map(K::as_ref)), hasher)
    }
}

impl Sealed for u64 {
    #[inline]
    fn to_key_hash(&self, hasher: KeyHasher) -> KeyHash {
        KeyHash::new((mix(*self) >> 32) as u32, hasher)
    }
}

impl Sealed for KeyHash {
    #[inline]
    fn to_key_hash(&self, _: KeyHasher) -> KeyHash {
        *self
    }

    #[inline(always)]
    fn position(&self, hasher: KeyHasher) -> Option<u32> {
        self.get_if_hashed_by(hasher)
    }
}

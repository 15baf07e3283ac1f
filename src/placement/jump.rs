//! Jump consistent hashing.

use std::num::NonZeroU32;

/// The bucket, in `0..buckets`, of a key under Lamping and Veach's jump consistent hash.
///
/// It needs no memory and is perfectly even, but buckets have no names or weights, and **only the
/// last bucket can be removed**. Use it for numbered shards, not for servers that fail. Takes
/// O(log `buckets`) time.
///
/// ```
/// use std::num::NonZeroU32;
///
/// let buckets = NonZeroU32::new(100).unwrap();
/// assert_eq!(compact_ketama::jump_hash(1, buckets), 55);
/// ```
#[inline]
pub fn jump_hash(mut key: u64, buckets: NonZeroU32) -> u32 {
    // Adding and then subtracting 2⁵² rounds to the nearest integer, faster than a conversion to an
    // integer and back.
    const ROUNDING_OFFSET: f64 = (1u64 << 52) as f64;
    let bucket_count = f64::from(buckets.get());
    let mut bucket_plus_one = 1.0;
    loop {
        key = key.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        // These are the paper's operations in the paper's order, which IEEE 754 rounds identically
        // on every machine.
        let next = bucket_plus_one * (f64::from(1u32 << 31) / f64::from((key >> 33) as u32 + 1));
        if next >= bucket_count {
            return bucket_plus_one as u32 - 1;
        }
        let nearest_integer = (next + ROUNDING_OFFSET) - ROUNDING_OFFSET;
        // This is `floor(next) + 1`.
        bucket_plus_one = nearest_integer + if nearest_integer <= next { 1.0 } else { 0.0 };
    }
}

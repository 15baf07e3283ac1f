//! CRC-32 polynomial arithmetic, and the portable implementation.

/// Feeds `bit_count` zero bits to a CRC-32 register, which multiplies it by x^`bit_count`.
pub(crate) const fn crc_shift(mut register: u32, mut bit_count: usize) -> u32 {
    const POLYNOMIAL: u32 = 0xEDB8_8320;
    while bit_count > 0 {
        register = (register >> 1) ^ ((register & 1) * POLYNOMIAL);
        bit_count -= 1;
    }
    register
}

/// Updates `crc` with `bytes`, on any processor. Not inlined, so that a lookup is small enough to
/// inline.
#[inline(never)]
pub(super) fn crc32_portable(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

//! CRC-32 of a short key with no branch on its length.
//!
//! General CRC routines loop over the key. Lengths vary, so the loop's exit is mispredicted, which
//! stops the processor from overlapping one lookup's cache misses with the next. Here a masked load
//! puts the key at the end of a fixed-size block, since leading zeros do not change a remainder.
//! Each word of the block is carry-less multiplied by the folding constant for its position, and
//! the sum is reduced once.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::{cast, pod_read_unaligned};

use super::polynomial::{crc_shift, crc32_portable};

/// Longer keys use [`crc32_portable`].
const MAX_KEY_LEN: usize = 320;
const PAGE_BYTES: usize = 4096;

/// The polynomial with its x^32 term, bit-reflected.
const POLYNOMIAL: u64 = (crc_shift(1, 1) as u64) << 1 | 1;

/// The carry-less inverse of [`POLYNOMIAL`] modulo 2^64.
const INVERSE: u64 = {
    let mut inverse = 0;
    let mut remainder = 1;
    let mut bit = 0;
    while bit < 64 {
        if remainder >> bit & 1 == 1 {
            inverse |= 1 << bit;
            remainder ^= POLYNOMIAL << bit;
        }
        bit += 1;
    }
    inverse
};

/// The folding constant of an 8-byte word: the power of x, modulo the polynomial, that its position
/// in the message multiplies it by.
struct FoldingConstants {
    /// Indexed by the number of bytes after the word.
    by_trailing_bytes: [u64; MAX_KEY_LEN],
    /// Indexed by the word's position in the longest block.
    by_word_index: [u64; MAX_KEY_LEN / 8],
}

static FOLDING_CONSTANTS: FoldingConstants = {
    let mut by_trailing_bytes = [0; MAX_KEY_LEN];
    let mut by_word_index = [0; MAX_KEY_LEN / 8];
    let mut byte_count = 0;
    while byte_count < MAX_KEY_LEN {
        by_trailing_bytes[byte_count] = (crc_shift(1 << 31, 8 * byte_count + 32) as u64) << 1;
        by_word_index[MAX_KEY_LEN / 8 - 1 - byte_count / 8] = by_trailing_bytes[byte_count & !7];
        byte_count += 1;
    }
    FoldingConstants { by_trailing_bytes, by_word_index }
};

/// Flattened and read from byte `n`, this is the mask of the longest block's last `n` bytes.
static MASKS: [[u8; MAX_KEY_LEN]; 2] = [[0; MAX_KEY_LEN], [0xFF; MAX_KEY_LEN]];

/// A CRC-32 implementation. The caller must ensure that the processor has its target features.
type Routine = unsafe fn(u32, &[u8]) -> u32;

/// Returns the routines that this processor supports, fastest first.
fn detect_routines() -> impl Iterator<Item = Routine> {
    let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("vpclmulqdq");
    let has_avx512 =
        has_avx2 && is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("bmi2");
    let routines: [(bool, Routine); 2] = [(has_avx512, crc32_avx512), (has_avx2, crc32_avx2)];
    routines.into_iter().filter_map(|(is_supported, routine)| is_supported.then_some(routine))
}

/// Returns the same result as [`crc32_portable`], which it calls for unsupported key lengths and
/// processors.
#[inline]
pub(super) fn crc32(crc: u32, key: &[u8]) -> u32 {
    static FASTEST: LazyLock<Routine> =
        LazyLock::new(|| detect_routines().next().unwrap_or(crc32_portable));
    if (8..=MAX_KEY_LEN).contains(&key.len()) {
        // SAFETY: `detect_routines` has checked the features.
        unsafe { FASTEST(crc, key) }
    } else {
        crc32_portable(crc, key)
    }
}

#[target_feature(enable = "avx512bw,vpclmulqdq,bmi2")]
fn crc32_avx512(crc: u32, key: &[u8]) -> u32 {
    if key.len() <= 128 {
        fold_512_bit_vectors::<128>(crc, key)
    } else {
        fold_512_bit_vectors::<MAX_KEY_LEN>(crc, key)
    }
}

#[target_feature(enable = "avx2,vpclmulqdq")]
fn crc32_avx2(crc: u32, key: &[u8]) -> u32 {
    match key.len() {
        ..=16 => fold_256_bit_vectors::<32>(crc, key),
        17..=128 => fold_256_bit_vectors::<128>(crc, key),
        // On Zen 3, masked loads of a longer key that is not in cache take four times as long.
        _ => crc32_portable(crc, key),
    }
}

/// Returns the start of the `SIZE`-byte block that ends where `key` ends, and the folding constants
/// of its words. Returns `None` if `key` does not fit, or if the block would start before the key's
/// first page: AMD does not guarantee that a masked-off lane cannot fault.
#[inline]
#[target_feature(enable = "avx2")]
fn locate_block<const SIZE: usize>(key: &[u8]) -> Option<(*const u8, &'static [u64])> {
    // Masked loads do not train the hardware prefetcher on consecutive keys.
    _mm_prefetch::<_MM_HINT_T0>(key.as_ptr().cast());
    let is_loadable =
        (4..=SIZE).contains(&key.len()) && key.as_ptr().addr() % PAGE_BYTES >= SIZE - key.len();
    let start = key.as_ptr_range().end.wrapping_sub(SIZE);
    debug_assert!(!is_loadable || start.addr() / PAGE_BYTES == key.as_ptr().addr() / PAGE_BYTES);
    is_loadable.then(|| (start, &FOLDING_CONSTANTS.by_word_index[(MAX_KEY_LEN - SIZE) / 8..]))
}

#[inline]
#[target_feature(enable = "avx512bw,vpclmulqdq,bmi2")]
fn fold_512_bit_vectors<const SIZE: usize>(crc: u32, key: &[u8]) -> u32 {
    let Some((block, constants)) = locate_block::<SIZE>(key) else {
        return crc32_portable(crc, key);
    };
    let mut sum = _mm512_setzero_si512();
    for (offset, &constants) in (0..).step_by(64).zip(constants.as_chunks::<8>().0) {
        // The key starts at byte `SIZE - key.len()` of the block; earlier bytes are masked off.
        let mask = u64::MAX.unbounded_shl((SIZE - key.len()).saturating_sub(offset) as u32);
        // SAFETY: the mask selects only bytes of `key`, and the others lie on its first page.
        let words = unsafe { _mm512_maskz_loadu_epi8(mask, block.wrapping_add(offset).cast()) };
        sum = _mm512_xor_si512(sum, _mm512_clmulepi64_epi128::<0x00>(words, cast(constants)));
        sum = _mm512_xor_si512(sum, _mm512_clmulepi64_epi128::<0x11>(words, cast(constants)));
    }
    let [low, high]: [__m256i; 2] = cast(sum);
    reduce(_mm256_xor_si256(low, high), u64::from(!crc) << 32, key.len() - 4)
}

/// AVX2 masks whole 4-byte lanes, so the bytes before the first whole lane are combined with the
/// CRC register instead.
#[inline]
#[target_feature(enable = "avx2,vpclmulqdq")]
fn fold_256_bit_vectors<const SIZE: usize>(crc: u32, key: &[u8]) -> u32 {
    let Some((block, constants)) = locate_block::<SIZE>(key) else {
        return crc32_portable(crc, key);
    };
    let lane_byte_count = key.len() & !3;
    let prefix_bit_count = 8 * (key.len() % 4);
    let masks =
        MASKS.as_flattened()[MAX_KEY_LEN - SIZE + lane_byte_count..][..SIZE].as_chunks::<32>().0;
    let mut sum = _mm256_setzero_si256();
    for (vector_index, &constants) in constants.as_chunks::<4>().0.iter().enumerate() {
        let start = block.wrapping_add(32 * vector_index);
        // SAFETY: the mask selects only bytes of `key`, and the others lie on its first page.
        let words = unsafe { _mm256_maskload_epi32(start.cast(), cast(masks[vector_index])) };
        sum = _mm256_xor_si256(sum, _mm256_clmulepi64_epi128::<0x00>(words, cast(constants)));
        sum = _mm256_xor_si256(sum, _mm256_clmulepi64_epi128::<0x11>(words, cast(constants)));
    }
    let prefix = pod_read_unaligned::<u32>(&key[..4]) & !(u32::MAX << prefix_bit_count);
    reduce(sum, u64::from(prefix ^ !crc) << (32 - prefix_bit_count), lane_byte_count - 4)
}

/// Adds `head` to `sum`, and reduces the result to a CRC-32. `head` is a word that has the CRC
/// register of the preceding bytes, aligned with the first four bytes of the key.
/// `trailing_byte_count` is the number of key bytes after `head`.
#[inline]
#[target_feature(enable = "avx2,pclmulqdq")]
fn reduce(sum: __m256i, head: u64, trailing_byte_count: usize) -> u32 {
    let head = cast([head, FOLDING_CONSTANTS.by_trailing_bytes[trailing_byte_count]]);
    let [low, high]: [__m128i; 2] = cast(sum);
    let sum = _mm_xor_si128(_mm_xor_si128(low, _mm_clmulepi64_si128::<0x01>(head, head)), high);
    // Adding the multiple of the polynomial that clears the low 64 bits leaves the remainder.
    let constants = cast([INVERSE, POLYNOMIAL]);
    let quotient = _mm_clmulepi64_si128::<0x00>(sum, constants);
    let remainder = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x10>(quotient, constants));
    !cast::<_, [u32; 4]>(remainder)[2]
}

#[test]
fn every_routine_matches_portable_crc32() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut bytes = [0; 2 * PAGE_BYTES];
    rng.fill(&mut bytes);
    for routine in detect_routines() {
        for len in (0..2 * MAX_KEY_LEN).cycle().take(50_000) {
            let crc = rng.u32(..);
            let key = &bytes[rng.usize(..PAGE_BYTES)..][..len];
            // SAFETY: as in `crc32`.
            assert_eq!(unsafe { routine(crc, key) }, crc32_portable(crc, key), "{len} bytes");
        }
    }
}

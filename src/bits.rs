//! Bit sets, stored as slices of 64-bit words.

/// Returns the indexes of the set bits of `word`, in ascending order.
#[inline]
pub(crate) fn iter_set_bits(mut word: u64) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        if word == 0 {
            return None;
        }
        let bit_index = word.trailing_zeros() as usize;
        word &= word - 1;
        Some(bit_index)
    })
}

/// Returns the indexes of the set bits of `words`, in ascending order.
#[inline]
pub(crate) fn iter_set_bits_in_words(
    words: impl Iterator<Item = u64> + Clone,
) -> impl Iterator<Item = usize> + Clone {
    words
        .enumerate()
        .flat_map(|(word_index, word)| iter_set_bits(word).map(move |bit| 64 * word_index + bit))
}

/// Whether bit `index` is set. Bits past the end of `words` count as clear.
#[inline]
pub(crate) fn is_set(words: &[u64], index: usize) -> bool {
    words.get(index / 64).is_some_and(|word| word >> (index % 64) & 1 == 1)
}

/// Sets bit `index`, which must be within `words`.
#[inline]
pub(crate) fn set(words: &mut [u64], index: usize) {
    words[index / 64] |= 1 << (index % 64);
}

/// Returns every `step`-th index of [`iter_set_bits_in_words`], starting with the first. A word
/// that contains no such index is skipped with one population count.
pub(crate) fn iter_every_nth_set_bit(
    words: impl Iterator<Item = u64>,
    step: u32,
) -> impl Iterator<Item = usize> {
    // The number of set bits to skip before the next one is returned.
    let mut next_skip_count = 0;
    words.enumerate().flat_map(move |(word_index, word)| {
        let skip_count = next_skip_count;
        let set_bit_count = word.count_ones();
        // Of this word's set bits, the one at `skip_count` and every `step`-th after it are
        // returned. The rest of the last step carries over to the next word.
        next_skip_count = if skip_count >= set_bit_count {
            skip_count - set_bit_count
        } else {
            (step - (set_bit_count - skip_count) % step) % step
        };
        let mut remaining_bits = if skip_count < set_bit_count { word } else { 0 };
        let mut gap = skip_count;
        std::iter::from_fn(move || {
            for _ in 0..std::mem::replace(&mut gap, step - 1) {
                // Clear the lowest set bit, or finish this word if none remains.
                remaining_bits &= remaining_bits.checked_sub(1)?;
            }
            let bit_index = iter_set_bits(remaining_bits).next()?;
            remaining_bits &= remaining_bits - 1;
            Some(64 * word_index + bit_index)
        })
    })
}

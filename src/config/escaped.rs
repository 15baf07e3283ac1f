//! Escapes untrusted text for display.

use std::fmt;

/// Displays untrusted bytes, such as a node's name, with escapes, so that they cannot inject
/// terminal control sequences or line breaks. Unlike `{:?}`, it adds no quotes.
///
/// ```
/// use compact_ketama::config::Escaped;
///
/// assert_eq!(Escaped(b"cache-a\n\xFF").to_string(), r"cache-a\n\xff");
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    ' '..='~' => write!(f, "{character}")?,
                    _ => write!(f, "{}", character.escape_debug())?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

//! Parses a [`Fleet`] from TOML or JSON.

use std::path::Path;

use serde_path_to_error::Path as FieldPath;

use super::{error::FleetError, fleet::Fleet};

/// The largest fleet file: 32 MiB, which is 500 bytes for each of 65,536 nodes.
pub const MAX_FILE_BYTES: usize = 32 << 20;

/// A syntax error closer than this to the end of a prefix may be caused by a truncated token.
const MIN_BYTES_AFTER_ERROR: usize = 1024;

/// The syntax of a fleet file.
///
/// ```
/// use compact_ketama::config::Format;
///
/// assert_eq!(Format::from_path("fleet.JSON"), Ok(Format::Json));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// TOML.
    Toml,
    /// JSON.
    Json,
}

impl Format {
    /// The format that a file's extension names.
    ///
    /// # Errors
    ///
    /// Unless it is `.toml` or `.json`, in any letter case.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self, FleetError> {
        match path.as_ref().extension() {
            Some(extension) if extension.eq_ignore_ascii_case("toml") => Ok(Self::Toml),
            Some(extension) if extension.eq_ignore_ascii_case("json") => Ok(Self::Json),
            _ => Err(FleetError::new("a fleet file's name must end in .toml or .json")),
        }
    }
}

impl Fleet {
    /// Reads a file's content: UTF-8, with or without a byte-order mark or CRLF. Whether the nodes
    /// make a ring is checked by [`router`](Self::router) and [`apply`](Self::apply).
    ///
    /// # Errors
    ///
    /// If the content is over [`MAX_FILE_BYTES`], or not a fleet file.
    pub fn parse(content: impl AsRef<[u8]>, format: Format) -> Result<Self, FleetError> {
        let content = content.as_ref();
        if content.len() > MAX_FILE_BYTES {
            return Err(FleetError::new(format!(
                "the file is over the limit of {MAX_FILE_BYTES} bytes"
            )));
        }
        let text = str::from_utf8(content).map_err(|error| {
            let line = find_line_number(content, error.valid_up_to());
            FleetError::new("the file is not UTF-8; save it in that encoding").at_line(Some(line))
        })?;
        let text = text.trim_start_matches('\u{FEFF}');
        match format {
            Format::Toml => parse_toml(text),
            Format::Json => parse_json(text),
        }
    }
}

fn parse_toml(text: &str) -> Result<Fleet, FleetError> {
    let to_fleet_error = |field, error: &toml::de::Error| {
        let line = error.span().map(|span| find_line_number(text.as_bytes(), span.start));
        create_field_error(field, error.message()).at_line(line)
    };
    if let Some(error) = find_early_syntax_error(text) {
        return Err(to_fleet_error(None, &error));
    }
    let document = toml::Deserializer::parse(text).map_err(|error| to_fleet_error(None, &error))?;
    serde_path_to_error::deserialize(document)
        .map_err(|error| to_fleet_error(Some(error.path().clone()), error.inner()))
}

/// Looks for a syntax error in increasingly long prefixes of `text`. The TOML parser reads its
/// whole input before it reports an error, and uses up to 70 times the input's size in memory.
fn find_early_syntax_error(text: &str) -> Option<toml::de::Error> {
    let prefix_lens =
        [1 << 16, 1 << 19, 1 << 22].into_iter().take_while(|len| 2 * len < text.len());
    prefix_lens.map(|len| &text[..text.floor_char_boundary(len)]).find_map(|prefix| {
        let error = toml::Deserializer::parse(prefix).err()?;
        // An error caused by the truncation is followed only by whitespace and comments.
        let rest = prefix.get(error.span()?.end..)?;
        let is_content = |line: &str| !line.trim().is_empty() && !line.trim().starts_with('#');
        (rest.len() > MIN_BYTES_AFTER_ERROR && rest.lines().any(is_content)).then_some(error)
    })
}

fn parse_json(text: &str) -> Result<Fleet, FleetError> {
    let to_fleet_error = |field, error: &serde_json::Error| {
        let message = error.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        create_field_error(field, message).at_line(Some(error.line()).filter(|&line| line > 0))
    };
    let mut document = serde_json::Deserializer::from_str(text);
    let fleet = serde_path_to_error::deserialize(&mut document)
        .map_err(|error| to_fleet_error(Some(error.path().clone()), error.inner()))?;
    document.end().map(|()| fleet).map_err(|error| to_fleet_error(None, &error))
}

/// Creates an error whose message is prefixed with the path of `field`, if it is known.
fn create_field_error(field: Option<FieldPath>, message: &str) -> FleetError {
    // The root shows as "." and a key that did not parse as "?".
    let field = field.map(|path| path.to_string());
    match field.as_deref().map(|path| path.trim_end_matches(['.', '?'])) {
        None | Some("") => FleetError::new(message),
        Some(field) => FleetError::new(format!("{field}: {message}")),
    }
}

/// Returns the 1-based number of the line that contains the byte at `offset`.
fn find_line_number(content: &[u8], offset: usize) -> usize {
    1 + content.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}

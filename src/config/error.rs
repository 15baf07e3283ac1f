//! The error type for fleet files.

use std::{error::Error, fmt};

use super::escaped::Escaped;

/// The error for an invalid fleet file. It names the field or the node, and is safe to print:
/// control characters from the file are escaped.
///
/// ```
/// use compact_ketama::config::{Fleet, Format};
///
/// let error = Fleet::parse("[[nodes]]\nname = 'a'\nwieght = 2", Format::Toml).unwrap_err();
/// assert!(error.to_string().starts_with("line 3: nodes[0].wieght: unknown field"));
/// assert_eq!(error.line(), Some(3));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetError {
    message: String,
    line: Option<usize>,
}

impl FleetError {
    pub(super) fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), line: None }
    }

    pub(super) fn at_line(self, line: Option<usize>) -> Self {
        Self { line, ..self }
    }

    /// The line, counting from 1, if the parser knows it.
    pub fn line(&self) -> Option<usize> {
        self.line
    }
}

impl fmt::Display for FleetError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        Escaped(self.message.as_bytes()).fmt(f)
    }
}

impl Error for FleetError {}

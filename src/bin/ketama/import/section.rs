//! The result type that both importers share, and the selection of an upstream or pool by name.

use anyhow::{Result, bail};
use compact_ketama::config::Fleet;

use crate::output::format_name_list;

/// An imported fleet, with notes for the user about omitted or approximated settings.
pub struct Imported {
    pub fleet: Fleet,
    pub notes: Vec<String>,
}

/// Returns the section called `name`, or the only section if `name` is `None`. `section_kind` is
/// "upstream" or "pool", for error messages.
pub fn select_section<V>(
    mut sections: Vec<(String, V)>,
    name: Option<&str>,
    section_kind: &str,
) -> Result<(String, V)> {
    let format_names =
        || format_name_list(&Vec::from_iter(sections.iter().map(|(name, _)| &**name)));
    let index =
        sections.iter().position(|(section_name, _)| name.is_none_or(|name| name == section_name));
    match (name, index) {
        (None, None) => bail!("the file has no {section_kind}"),
        (None, Some(_)) if sections.len() > 1 => {
            bail!("choose one {section_kind} with --name: {}", format_names())
        }
        (Some(name), None) => {
            bail!("no {section_kind} is named {name:?}; the file has: {}", format_names())
        }
        (_, Some(index)) => Ok(sections.swap_remove(index)),
    }
}

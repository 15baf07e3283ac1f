//! Splits the output of `nginx -T` into files, and resolves `include` directives against them.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use compact_ketama::config::MAX_FILE_BYTES;
use glob::{MatchOptions, Pattern};

use super::lexer::{Item, Lexer};

/// Each file in a dump is preceded by a line with this prefix, the file's path and a colon.
const FILE_MARKER: &str = "# configuration file ";
/// The limit on the total size of included files, so that an include cycle fails quickly.
const MAX_INCLUDED_BYTES: usize = 2 * MAX_FILE_BYTES;
const MIN_BYTES_PER_INCLUDE: usize = 256;

pub struct Dump<'a> {
    /// Each file's path and content, the main file first. Empty if the input is not a dump.
    files: Vec<(PathBuf, Lexer<'a>)>,
    /// The input from the first file on. nginx prints its own messages before that.
    pub whole_input: Lexer<'a>,
    included_bytes: Cell<usize>,
}

/// A line that starts with [`FILE_MARKER`].
struct FileMarker<'a> {
    path: &'a Path,
    /// The byte offset of the line in the dump.
    offset: usize,
    line_number: usize,
}

impl<'a> Dump<'a> {
    pub fn new(content: &'a str) -> Self {
        let mut markers = Vec::new();
        let mut offset = 0;
        for (line_number, line) in (1..).zip(content.split_inclusive('\n')) {
            if let Some(path) = parse_marker(line) {
                markers.push(FileMarker { path, offset, line_number });
            }
            offset += line.len();
        }
        let ends = markers.iter().skip(1).map(|marker| marker.offset).chain([content.len()]);
        let files = markers.iter().zip(ends).map(|(marker, end)| {
            let bytes = &content.as_bytes()[marker.offset..end];
            (normalize_path(marker.path), Lexer::starting_at(bytes, marker.line_number))
        });
        let has_only_messages = |text: &str| text.lines().all(|line| line.starts_with("nginx: "));
        let whole_input = match markers.first() {
            Some(marker) if has_only_messages(&content[..marker.offset]) => {
                Lexer::starting_at(&content.as_bytes()[marker.offset..], marker.line_number)
            }
            _ => Lexer::new(content.as_bytes()),
        };
        Self { files: files.collect(), whole_input, included_bytes: Cell::new(0) }
    }

    /// Returns the files that `include pattern;` matches, in nginx's order.
    fn find_files(&self, pattern: &str) -> Result<Vec<Lexer<'a>>> {
        let Some((main_path, _)) = self.files.first() else {
            bail!("`include` hides some servers; import the output of `nginx -T`");
        };
        let path = normalize_path(&main_path.with_file_name("").join(pattern));
        let is_glob = pattern.contains(['*', '?', '[']);
        let glob = if is_glob { Some(parse_glob(&path.to_string_lossy())?) } else { None };
        let options = MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            case_sensitive: true,
        };
        let mut files = Vec::from_iter(self.files.iter().filter(|(file_path, _)| match &glob {
            Some(glob) => glob.matches_path_with(file_path, options),
            None => *file_path == path,
        }));
        ensure!(
            is_glob || !files.is_empty(),
            "the dump lacks the included file {}",
            path.display()
        );
        files.sort_by_key(|(path, _)| path.as_os_str());

        let file_bytes: usize = files.iter().map(|(_, lexer)| lexer.count_remaining_bytes()).sum();
        // Add the cost of scanning `self.files`, so that empty matches also reach the limit.
        self.included_bytes
            .update(|bytes| bytes + file_bytes + self.files.len().max(MIN_BYTES_PER_INCLUDE));
        ensure!(
            self.included_bytes.get() <= MAX_INCLUDED_BYTES,
            "includes add up to over {MAX_INCLUDED_BYTES} bytes; does a file include itself?"
        );
        Ok(files.into_iter().map(|(_, lexer)| lexer.clone()).collect())
    }

    /// Calls `visit` with each directive from `start` to the end of its block, following includes.
    /// An `include` that matches no file is passed to `visit` too.
    pub fn read_block(
        &self,
        start: &Lexer<'a>,
        mut visit: impl FnMut(&[String]) -> Result<()>,
    ) -> Result<()> {
        let mut stack = vec![start.clone()];
        while let Some(lexer) = stack.last_mut() {
            let item = lexer.next_item().map_err(Error::msg)?;
            let line = lexer.line();
            match item {
                Some(Item::Directive(words)) if words[0] == "include" && words.len() == 2 => {
                    let files =
                        self.find_files(&words[1]).with_context(|| format!("line {line}"))?;
                    if files.is_empty() {
                        visit(&words)?;
                    }
                    stack.extend(files.into_iter().rev());
                }
                Some(Item::Directive(words)) => {
                    visit(&words).with_context(|| format!("line {line}"))?
                }
                Some(Item::Open(_)) => bail!("line {line}: an upstream has a block inside it"),
                Some(Item::Close) | None => {
                    stack.pop();
                }
            }
        }
        Ok(())
    }
}

/// Returns the path in a line that starts a file. Its first word must have a slash, which excludes
/// a comment such as `# configuration file for the caches:`.
fn parse_marker(line: &str) -> Option<&Path> {
    let path = line.trim_end().strip_prefix(FILE_MARKER)?.strip_suffix(':')?;
    let first_word = path.split(' ').next()?;
    first_word.contains('/').then_some(Path::new(path))
}

/// Removes repeated slashes and inner `.` components, which nginx leaves in the paths it prints.
fn normalize_path(path: &Path) -> PathBuf {
    path.components().collect()
}

/// Parses a glob(3) pattern, whose syntax differs from that of `Pattern`.
fn parse_glob(pattern: &str) -> Result<Pattern> {
    ensure!(
        !pattern.contains("[:") && !pattern.contains('\\'),
        "cannot match {pattern}, which has a character class or an escape; name its files instead"
    );
    let mut pattern = pattern.replace("[^", "[!");
    while pattern.contains("**") {
        pattern = pattern.replace("**", "*");
    }
    Ok(Pattern::new(&pattern)?)
}

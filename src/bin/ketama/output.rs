//! Formatting and output helpers that all commands share.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::{fmt, path::Path, thread, time::Duration};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use compact_ketama::{analysis::Sampling, config::Escaped};
use indicatif::ProgressBar;
use serde::Serialize;

/// The input was valid, but a limit or a target was not met. The exit code is 1, not 2.
#[derive(Debug)]
pub struct CheckFailed(pub String);

impl fmt::Display for CheckFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CheckFailed {}

/// The maximum number of characters of a name or key in a table cell. Without it, one long value
/// would widen its whole column.
const MAX_CELL_CHARS: usize = 72;

pub fn escape_text(text: &str) -> Escaped<'_> {
    Escaped(text.as_bytes())
}

pub fn escape_path(path: &Path) -> Escaped<'_> {
    Escaped(path.as_os_str().as_encoded_bytes())
}

/// Escapes `bytes` and truncates the result to [`MAX_CELL_CHARS`], for a table or a chart.
pub fn escape_and_truncate(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    // A character is at most 4 bytes, so this prefix overflows the cell if the whole value does.
    let mut escaped = Escaped(&bytes[..bytes.len().min(5 * MAX_CELL_CHARS)]).to_string();
    if let Some((end, _)) = escaped.char_indices().nth(MAX_CELL_CHARS) {
        escaped.replace_range(end.., "…");
    }
    escaped
}

/// Joins the first few `names` with commas, and appends the count of the rest.
pub fn format_name_list(names: &[&str]) -> String {
    const MAX_LISTED_NAMES: usize = 5;
    let listed_names: Vec<_> =
        names.iter().take(MAX_LISTED_NAMES).map(escape_and_truncate).collect();
    match names.len().saturating_sub(MAX_LISTED_NAMES) {
        0 => listed_names.join(", "),
        omitted_count => format!("{} and {omitted_count} more", listed_names.join(", ")),
    }
}

/// Writes `bytes` as [`Escaped`] does, with a fast path for printable ASCII.
pub fn write_escaped(out: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    // Unlike `all`, `fold` has no early exit, so the compiler can vectorize it.
    let is_printable =
        bytes.iter().fold(true, |printable, byte| printable & (b' '..=b'~').contains(byte));
    if is_printable { out.write_all(bytes) } else { write!(out, "{}", Escaped(bytes)) }
}

/// Writes a line for each address, with the names of the nodes that share it.
pub fn write_shared_addrs<'a>(
    f: &mut fmt::Formatter<'_>,
    shared_addrs: impl Iterator<Item = (&'a &'a str, &'a Vec<&'a str>)>,
) -> fmt::Result {
    for (addr, names) in shared_addrs {
        let addr = escape_and_truncate(addr);
        writeln!(f, "One address, {addr}, is shared by {}.", format_name_list(names))?;
    }
    Ok(())
}

pub fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

pub fn warn(message: impl fmt::Display) {
    // A failure to write to standard error cannot be reported anywhere.
    let _ = writeln!(io::stderr(), "{message}");
}

pub fn write_json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

/// Writes `report` as JSON or text. A broken pipe is ignored, so that a check such as `--max-moved`
/// still determines the exit code.
pub fn write_report(
    out: &mut impl Write,
    json: bool,
    report: &(impl Serialize + fmt::Display),
) -> Result<()> {
    let result = if json { write_json_line(out, report) } else { write!(out, "{report}") };
    match result.and_then(|()| out.flush()) {
        Err(error) if !is_broken_pipe(&error) => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn format_percent(fraction: f64) -> String {
    format!("{:.2}%", 100.0 * fraction)
}

/// As [`format_percent`], but with as many decimals as a small value needs to differ from 0.
pub fn format_small_percent(fraction: f64) -> String {
    let percent = 100.0 * fraction;
    let decimal_count =
        if percent > 0.0 { (-percent.log10()).ceil().clamp(2.0, 12.0) as usize } else { 2 };
    format!("{percent:.decimal_count$}%")
}

pub fn format_bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

pub fn format_sampling(sampling: Sampling) -> String {
    format!(
        "sampled on {} keys with a fixed seed, error {:.3}%",
        sampling.keys,
        100.0 * sampling.error
    )
}

/// Formats a table. The columns in `numeric_columns` are right-aligned.
pub fn format_table<const N: usize>(
    header: [&str; N],
    numeric_columns: std::ops::Range<usize>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().take(numeric_columns.end).skip(numeric_columns.start) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}

/// Runs `work`. If it takes over a second and standard error is a terminal, shows a spinner.
pub fn with_progress<R>(label: &'static str, work: impl FnOnce() -> R) -> R {
    if !io::stderr().is_terminal() {
        return work();
    }
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let run_spinner = move || {
        let spinner = ProgressBar::new_spinner();
        let mut timeout = Duration::from_secs(1);
        while stop_receiver.recv_timeout(timeout) == Err(Timeout) {
            spinner.set_message(format!("{label} ({} s)", spinner.elapsed().as_secs()));
            spinner.tick();
            timeout = Duration::from_millis(100);
        }
        spinner.finish_and_clear();
    };
    thread::scope(|scope| {
        // If the thread cannot be spawned, `work` runs without a spinner.
        let _ = thread::Builder::new().spawn_scoped(scope, run_spinner);
        // Dropping the sender, on return or on panic, stops the spinner.
        let _stop_guard = stop_sender;
        work()
    })
}

//! Reads keys, one on each line, in bounded memory.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::input;
use crate::output::{escape_and_truncate, warn};

const MAX_KEY_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 1 << 16;
/// A line may hold a byte-order mark and a line ending in addition to its key.
const MAX_LINE_BYTES: usize = MAX_KEY_BYTES + 8;
/// The number of initial lines that are examined to detect a log file.
const SAMPLE_LINE_COUNT: u64 = 1000;
/// A line with at least this many spaces is treated as a log line.
const MIN_LOG_SPACE_COUNT: usize = 4;

/// The magic numbers of some binary formats, and the command that decodes each to text.
const DECODERS: [(&[u8], &str); 10] = [
    (b"\x1F\x8B", "gzip -dc"),
    (b"\x28\xB5\x2F\xFD", "zstd -dc"),
    (b"\xFD7zXZ", "xz -dc"),
    (b"BZh", "bzip2 -dc"),
    (b"\x04\x22\x4D\x18", "lz4 -dc"),
    (b"PK\x03\x04", "unzip -p"),
    (b"\xFF\xFE\0\0", "iconv -f UTF-32 -t UTF-8"),
    (b"\0\0\xFE\xFF", "iconv -f UTF-32 -t UTF-8"),
    (b"\xFF\xFE", "iconv -f UTF-16 -t UTF-8"),
    (b"\xFE\xFF", "iconv -f UTF-16 -t UTF-8"),
];

/// Calls `visit` with the keys as they arrive, a batch at a time. Blank lines, line endings and a
/// byte-order mark are dropped.
pub fn read_batches(
    mut input: impl Read,
    name: &str,
    mut visit: impl FnMut(&[&[u8]]) -> Result<()>,
) -> Result<()> {
    // A partial line stays at the start of the buffer.
    let mut buffer = vec![0; MAX_KEY_BYTES + 2 * READ_BYTES];
    let mut filled_len = 0;
    let mut line_number = 0u64;
    loop {
        let read_len = match input.read(&mut buffer[filled_len..filled_len + READ_BYTES]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result.with_context(|| name.to_owned())?,
        };
        let new_bytes = &buffer[filled_len..filled_len + read_len];
        if memchr::memchr(0, new_bytes).is_some() {
            return refuse_binary(name, &buffer);
        }
        let last_line_end = memchr::memrchr(b'\n', new_bytes).map(|index| filled_len + index + 1);
        filled_len += read_len;
        // Treat an oversized partial line as the last one, so that the length check rejects it.
        let is_last = read_len == 0 || (last_line_end.is_none() && filled_len > MAX_LINE_BYTES);
        let complete_len = if is_last { filled_len } else { last_line_end.unwrap_or(0) };

        let mut keys = Vec::new();
        let mut start = 0;
        // The last line needs no line ending.
        let last_end = if is_last { Some(complete_len) } else { None };
        for end in memchr::memchr_iter(b'\n', &buffer[..complete_len]).chain(last_end) {
            let line = &buffer[start..end];
            start = end + 1;
            line_number += 1;
            let mut key = line.strip_suffix(b"\r").unwrap_or(line);
            if line_number == 1 {
                ensure!(
                    !key.contains(&b'\r'),
                    "{name} has lines that end in CR alone; use LF or CRLF"
                );
                key = key.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(key);
            }
            ensure!(
                key.len() <= MAX_KEY_BYTES,
                "{name}, line {line_number}: the key is over {MAX_KEY_BYTES} bytes"
            );
            if !key.trim_ascii_start().is_empty() {
                keys.push(key);
            }
        }
        visit(&keys)?;
        if is_last {
            return Ok(());
        }
        buffer.copy_within(complete_len..filled_len, 0);
        filled_len -= complete_len;
    }
}

/// Returns the error for input that contains a zero byte. The magic number at the start of
/// `content` only selects the suggested decoder.
fn refuse_binary(name: &str, content: &[u8]) -> Result<()> {
    match DECODERS.iter().find(|(magic, _)| content.starts_with(magic)) {
        Some((_, command)) => bail!(
            "{name} is binary, and may be compressed or UTF-16; pipe it in as text, as in \
             `{command} FILE | ketama inspect FLEET --keys -`"
        ),
        None => bail!(
            "{name} is binary, and may be compressed or UTF-16; decode it to text, and pipe \
             that to `--keys -`"
        ),
    }
}

/// Calls [`read_batches`] on the `--keys` file at `path`, with a progress bar on a terminal.
/// Returns the number of keys.
pub fn read_file(path: &Path, mut visit: impl FnMut(&[&[u8]])) -> Result<u64> {
    let name = input::describe_path(path);
    let input = input::open(path).with_context(|| name.clone())?;
    let (progress, template) = match path.metadata().map(|metadata| metadata.len()) {
        Ok(len @ 1..) => {
            (ProgressBar::new(len), "reading keys {wide_bar} {bytes} of {total_bytes}")
        }
        _ => (ProgressBar::no_length(), "reading keys: {bytes}"),
    };
    progress.set_style(ProgressStyle::with_template(template)?);

    let mut key_count = 0;
    let mut log_line_count = 0;
    let mut first_log_line = None;
    let result = read_batches(progress.wrap_read(input), &name, |keys| {
        let sample = keys.iter().take(SAMPLE_LINE_COUNT.saturating_sub(key_count) as usize);
        for line in sample.filter(|line| is_log_line(line)) {
            log_line_count += 1;
            first_log_line.get_or_insert_with(|| escape_and_truncate(line));
        }
        key_count += keys.len() as u64;
        visit(keys);
        Ok(())
    });
    progress.finish_and_clear();
    result?;
    ensure!(key_count > 0, "{name} has no keys");
    if let Some(line) = first_log_line
        && 2 * log_line_count > key_count.min(SAMPLE_LINE_COUNT)
    {
        warn(format_args!(
            "warning: {name} looks like whole log lines and not keys, so these figures are \
             probably wrong. Each line is hashed whole, as in: {line}\n\
             Cut out what your proxy hashes. For the URLs in the combined log format, \
             use `awk '{{print $7}}' FILE | ketama … --keys -`"
        ));
    }
    Ok(key_count)
}

/// Whether the line looks like a record of a log, a table or a JSON document.
fn is_log_line(line: &[u8]) -> bool {
    let has_many_fields =
        line.contains(&b'\t') || memchr::memchr_iter(b' ', line).count() >= MIN_LOG_SPACE_COUNT;
    // Commas and bars also occur in keys, but seldom together with a time of day.
    let has_time_field =
        line.iter().any(|byte| b" ,;|".contains(byte)) && line.array_windows().any(is_time_of_day);
    let is_quoted = line.strip_prefix(b"{").unwrap_or(line).trim_ascii_start().starts_with(b"\"");
    let is_indented = line.starts_with(b" ");
    has_many_fields || has_time_field || is_quoted || is_indented
}

/// Whether `text` has the form `HH:MM:SS`.
fn is_time_of_day(text: &[u8; 8]) -> bool {
    text.map(|byte| if byte.is_ascii_digit() { b'0' } else { byte }) == *b"00:00:00"
}

//! Splits an nginx configuration into directives, by nginx's own rules.

/// nginx limits a word to the size of its configuration read buffer.
const MAX_WORD_BYTES: usize = 4096;
const MAX_WORD_COUNT: usize = 1 << 16;

#[derive(Debug, PartialEq)]
pub enum Item {
    /// Words that end with a semicolon.
    Directive(Vec<String>),
    /// Words that begin a block.
    Open(Vec<String>),
    Close,
}

/// A cursor in a file. A clone continues from the same offset.
#[derive(Clone)]
pub struct Lexer<'a> {
    rest: &'a [u8],
    depth: usize,
    line: usize,
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

impl<'a> Lexer<'a> {
    pub fn new(content: &'a [u8]) -> Self {
        Self::starting_at(content, 1)
    }

    /// Creates a lexer for `content` that starts at `line` of a larger file.
    pub fn starting_at(content: &'a [u8], line: usize) -> Self {
        Self { rest: content, depth: 0, line }
    }

    pub fn count_remaining_bytes(&self) -> usize {
        self.rest.len()
    }

    /// The line on which the latest item ends.
    pub fn line(&self) -> usize {
        self.line
    }

    /// Returns `None` at the end of the file. A Lua block is returned as one directive, without its
    /// code.
    pub fn next_item(&mut self) -> Result<Option<Item>, String> {
        self.read_item().map_err(|reason| format!("line {}: {reason}", self.line))
    }

    fn read_item(&mut self) -> Result<Option<Item>, &'static str> {
        let mut words = Vec::<String>::new();
        loop {
            let Some(&byte) = self.rest.first() else {
                return match (words.is_empty(), self.depth) {
                    (true, 0) => Ok(None),
                    (true, _) => Err("the file ends inside a block"),
                    (false, _) => Err("the file ends where a semicolon is expected"),
                };
            };
            match byte {
                _ if is_space(byte) => self.skip(1),
                b'#' => self.skip_past(b"\n"),
                b';' | b'{' if words.is_empty() => return Err("`;` or `{` follows no directive"),
                b'}' if !words.is_empty() => return Err("a semicolon is missing before `}`"),
                b';' | b'{' | b'}' => {
                    self.skip(1);
                    return self.finish_item(byte, words).map(Some);
                }
                _ if words.len() == MAX_WORD_COUNT => {
                    return Err("a directive has over 65,536 words");
                }
                _ => words.push(self.read_word()?),
            }
        }
    }

    fn finish_item(&mut self, terminator: u8, words: Vec<String>) -> Result<Item, &'static str> {
        Ok(match terminator {
            b';' => Item::Directive(words),
            b'{' if words[0].ends_with("_by_lua_block") => {
                self.skip_lua()?;
                Item::Directive(words)
            }
            b'{' => {
                self.depth += 1;
                Item::Open(words)
            }
            _ => {
                self.depth = self.depth.checked_sub(1).ok_or("`}` closes no block")?;
                Item::Close
            }
        })
    }

    /// Reads one word. Inside a word, a quote, `#`, `}` and the `{` of `${name}` are literal.
    fn read_word(&mut self) -> Result<String, &'static str> {
        let quote = Some(self.rest[0]).filter(|byte| b"'\"".contains(byte));
        if quote.is_some() {
            self.skip(1);
        }
        let mut word = Vec::new();
        let mut is_variable = false;
        loop {
            match *self.rest {
                _ if word.len() > MAX_WORD_BYTES => {
                    return Err("a word is too long (over 4,096 bytes); is a quote missing?");
                }
                [] => return Err("the file ends inside a word; is a quote or semicolon missing?"),
                [b'\\', escaped, ..] => {
                    match escaped {
                        b'"' | b'\'' | b'\\' => word.push(escaped),
                        b't' => word.push(b'\t'),
                        b'r' => word.push(b'\r'),
                        b'n' => word.push(b'\n'),
                        _ => word.extend([b'\\', escaped]),
                    }
                    is_variable = false;
                    self.skip(2);
                }
                [byte, ..] if Some(byte) == quote => {
                    self.skip(1);
                    break;
                }
                [byte, ..] if quote.is_none() && (is_space(byte) || byte == b';') => break,
                [b'{', ..] if quote.is_none() && !is_variable => break,
                [byte, ..] => {
                    is_variable = byte == b'$' || (is_variable && byte == b'{');
                    word.push(byte);
                    self.skip(1);
                }
            }
        }
        match self.rest.first() {
            Some(&next) if !is_space(next) && !b";{)".contains(&next) => {
                Err("text follows a closing quote")
            }
            _ => Ok(String::from_utf8_lossy(&word).into()),
        }
    }

    /// Skips the code of a Lua block. Braces in Lua strings and comments do not affect the depth.
    fn skip_lua(&mut self) -> Result<(), &'static str> {
        let mut depth = 1usize;
        while depth > 0 {
            let is_comment = self.rest.starts_with(b"--");
            if is_comment {
                self.skip(2);
            }
            match *self.rest {
                [] => return Err("the file ends inside a block of Lua"),
                // A long bracket, `[[` or `[=[` and so on, ends at the bracket of the same level.
                [b'[', ref after @ ..]
                    if let level = after.iter().take_while(|&&byte| byte == b'=').count()
                        && after.get(level) == Some(&b'[') =>
                {
                    self.skip_past(
                        format!("]{}]", "=".repeat(level.min(MAX_WORD_BYTES))).as_bytes(),
                    );
                }
                _ if is_comment => self.skip_past(b"\n"),
                [quote @ (b'\'' | b'"'), ..] => {
                    self.skip(1);
                    while self.rest.first().is_some_and(|&byte| byte != quote) {
                        let is_escape = self.rest[0] == b'\\';
                        self.skip(if is_escape { 2 } else { 1 });
                    }
                    self.skip(1);
                }
                [byte, ..] => {
                    match byte {
                        b'{' => depth += 1,
                        b'}' => depth -= 1,
                        _ => {}
                    }
                    self.skip(1);
                }
            }
        }
        Ok(())
    }

    fn skip_past(&mut self, delimiter: &[u8]) {
        self.skip(
            memchr::memmem::find(self.rest, delimiter)
                .map_or(self.rest.len(), |index| index + delimiter.len()),
        );
    }

    fn skip(&mut self, byte_count: usize) {
        let (skipped_bytes, rest) = self.rest.split_at(byte_count.min(self.rest.len()));
        self.line += skipped_bytes.iter().filter(|&&byte| byte == b'\n').count();
        self.rest = rest;
    }
}

#![no_main]

#[expect(dead_code, reason = "the fuzz target uses only part of the tool's lexer")]
#[path = "../../src/bin/ketama/import/lexer.rs"]
mod lexer;

use lexer::{Item, Lexer};

fn lex_items(content: &[u8]) -> Result<Vec<Item>, String> {
    let mut lexer = Lexer::new(content);
    std::iter::from_fn(|| lexer.next_item().transpose()).collect()
}

// Any ASCII input that lexes must give the same items after quoting every word and removing
// comments.
libfuzzer_sys::fuzz_target!(|content: &[u8]| {
    let Ok(expected) = lex_items(content) else { return };
    if !content.is_ascii() {
        return;
    }
    let quote_words = |words: &[String]| -> String {
        let quote =
            |word: &String| format!("'{}' ", word.replace('\\', "\\\\").replace('\'', "\\'"));
        words.iter().map(quote).collect()
    };
    let normalized = expected.iter().map(|item| match item {
        Item::Directive(words) => quote_words(words) + ";",
        Item::Open(words) => quote_words(words) + "{",
        Item::Close => "}".into(),
    });
    assert_eq!(lex_items(normalized.collect::<String>().as_bytes()), Ok(expected));
});

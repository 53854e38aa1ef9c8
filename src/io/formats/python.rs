//! Text that Python has printed.

/// Each character, with whether it is outside all strings.
pub fn characters(text: &str) -> impl Iterator<Item = (char, bool)> {
    let (mut quote, mut is_escaped) = (None, false);
    text.chars().map(move |c| {
        let was_outside = quote.is_none();
        match quote {
            None => quote = "'\"".contains(c).then_some(c),
            Some(open) if c == open && !is_escaped => quote = None,
            Some(_) => {}
        }
        is_escaped = c == '\\' && !is_escaped;
        (c, was_outside && quote.is_none())
    })
}

//! What is timed.

/// What a span stands for.
#[derive(Clone, Copy)]
pub(super) struct Activity {
    pub name: &'static str,
    pub handler: Option<&'static str>,
    pub communicates: bool,
}

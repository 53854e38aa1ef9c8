//! Equations in the notation of `einsum`.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

/// What an equation calls a dim.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    Letter(char),
    /// A dim of `...`, counted from the last.
    Batch(usize),
}

/// The names of the dims of each input, and last of the result, with the length of each name.
pub(crate) struct Equation {
    pub terms: Vec<Vec<Name>>,
    pub lens: BTreeMap<Name, usize>,
}

impl Equation {
    /// `given` has the lengths of letters that no input has.
    pub fn parse(
        op: &'static str,
        equation: &str,
        shapes: &[&[usize]],
        given: &[(char, usize)],
    ) -> Result<Self> {
        let unfit = |why: &str| {
            Error::invalid(op, format!("\"{equation}\" does not fit the shapes {shapes:?}: {why}"))
        };
        let text = equation.replace(' ', "");
        let (left, right) = text.split_once("->").ok_or_else(|| unfit("it has no `->`"))?;
        let texts = Vec::from_iter(left.split(',').chain([right]));
        if texts.len() != shapes.len() + 1 {
            return Err(unfit("it needs a term for each input"));
        }
        let mut batch = 0;
        for (index, text) in texts.iter().enumerate() {
            let letters = text.replacen("...", "", 1);
            if !letters.chars().all(|letter| letter.is_ascii_alphabetic()) {
                return Err(unfit("a term has only letters, and at most one `...`"));
            }
            match shapes.get(index).map(|dims| dims.len().checked_sub(letters.len())) {
                None | Some(Some(0)) => {}
                Some(Some(more)) if text.contains("...") => batch = batch.max(more),
                _ => return Err(unfit(&format!("\"{text}\" is for another number of dims"))),
            }
        }
        let names = |text: &str| {
            let dims = if text.contains("...") { batch } else { 0 };
            let (before, after) = text.split_once("...").unwrap_or((text, ""));
            let batch = (0..dims).rev().map(Name::Batch);
            before
                .chars()
                .map(Name::Letter)
                .chain(batch)
                .chain(after.chars().map(Name::Letter))
                .collect()
        };
        let terms: Vec<Vec<Name>> = texts.into_iter().map(names).collect();
        let mut lens =
            BTreeMap::from_iter(given.iter().map(|&(letter, len)| (Name::Letter(letter), len)));
        for (term, dims) in terms.iter().zip(shapes) {
            for (name, &len) in present(term, dims.len()).into_iter().zip(*dims) {
                match (name, lens.entry(name).or_insert(len)) {
                    (_, known) if *known == len => {}
                    (Name::Batch(_), _) if len == 1 => {}
                    (Name::Batch(_), known @ 1) => *known = len,
                    (Name::Batch(_), _) => return Err(unfit("their `...` do not broadcast")),
                    (Name::Letter(letter), _) => {
                        return Err(unfit(&format!("{letter} has two lengths")));
                    }
                }
            }
        }
        let has_len = |letter| lens.contains_key(&Name::Letter(letter));
        if let Some(letter) = right.chars().find(|&c| c.is_alphabetic() && !has_len(c)) {
            return Err(unfit(&format!(
                "no input has {letter}, and nothing else gives it a length"
            )));
        }
        Ok(Self { terms, lens })
    }
}

/// The names of a term that a tensor of so many dims has.
pub(crate) fn present(term: &[Name], rank: usize) -> Vec<Name> {
    let batch = rank - term.iter().filter(|name| matches!(name, Name::Letter(_))).count();
    term.iter().copied().filter(|name| !matches!(name, &Name::Batch(dim) if dim >= batch)).collect()
}

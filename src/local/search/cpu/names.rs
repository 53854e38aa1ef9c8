//! Labels: 32-bit names for the points of one tree, which order as their global ids do.

use rayon::prelude::*;

use super::NONE;

/// The global id of each row.
#[derive(Clone, Copy)]
pub enum RowIds<'a> {
    From(i64),
    List(&'a [i64]),
}

impl RowIds<'_> {
    #[inline(always)]
    pub fn get(&self, row: u32) -> i64 {
        match *self {
            Self::From(first) => first + i64::from(row),
            Self::List(ids) => ids[row as usize],
        }
    }

    /// The table of [`Names`] for these ids.
    pub fn table(&self) -> Vec<i64> {
        let ids = match *self {
            Self::From(first) => return vec![first],
            Self::List(ids) => ids,
        };
        let (low, high) = (ids.iter().min().unwrap_or(&0), ids.iter().max().unwrap_or(&0));
        if high.abs_diff(*low) < u64::from(NONE) {
            return vec![*low];
        }
        let mut table = ids.to_vec();
        table.par_sort_unstable();
        table
    }
}

/// Either one id, from which the labels count, or the id of every label, ascending.
#[derive(Clone, Copy)]
pub struct Names<'a>(pub &'a [i64]);

impl Names<'_> {
    #[inline(always)]
    pub fn id(&self, label: u32) -> i64 {
        match *self.0 {
            [first] => first + i64::from(label),
            _ => self.0[label as usize],
        }
    }

    /// The label of an id. An id that is not in the tree gets one that is not either.
    #[inline(always)]
    pub fn label(&self, id: i64) -> u32 {
        match *self.0 {
            [first] => u32::try_from(id - first).unwrap_or(NONE),
            _ => self.0.binary_search(&id).map_or(NONE, |label| label as u32),
        }
    }
}

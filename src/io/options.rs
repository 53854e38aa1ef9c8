//! What a file cannot always say for itself.

/// How to read delimited text where the defaults do not fit.
#[derive(Clone, Debug, Default)]
pub struct ReadOptions {
    pub(super) columns: Vec<String>,
    pub(super) decimal_mark: Option<DecimalMark>,
    pub(super) edge_list: bool,
    pub(super) node_count: Option<usize>,
}

/// What stands between the whole part of a number and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecimalMark {
    /// `1234.5`, or `1,234.5`.
    Point,
    /// `1234,5`, or `1.234,5`.
    Comma,
}

impl ReadOptions {
    /// The defaults: everything is found from the file.
    pub fn new() -> Self {
        Self::default()
    }

    /// The columns of the coordinates, or of an edge's source and destination: each a name from the
    /// header, or a number from 1.
    pub fn columns(mut self, columns: impl IntoIterator<Item = impl ToString>) -> Self {
        self.columns = columns.into_iter().map(|name| name.to_string()).collect();
        self
    }

    /// The decimal mark, for a file whose numbers leave it open.
    pub fn decimal_mark(mut self, mark: DecimalMark) -> Self {
        self.decimal_mark = Some(mark);
        self
    }

    /// Takes the rows of a `.csv`, `.tsv` or `.txt` file as edges, not points.
    pub fn edge_list(mut self) -> Self {
        self.edge_list = true;
        self
    }

    /// Says that an edge list's ids count from 0 among this many nodes. They are then kept as they
    /// are, and nodes without edges survive.
    pub fn node_count(mut self, count: usize) -> Self {
        self.node_count = Some(count);
        self
    }
}

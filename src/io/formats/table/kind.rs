//! What delimited text is read as.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Points,
    /// As in `.pts`, where a line with one number says how many points follow.
    CountedPoints,
    Edges,
}

impl Kind {
    /// The names that the wanted columns usually have.
    pub(super) fn usual_names(self) -> Vec<Vec<&'static str>> {
        match self {
            Self::Edges => {
                let ends = [["source", "target"], ["source", "destination"], ["src", "dst"]];
                ends.into_iter().chain([["from", "to"], ["u", "v"]]).map(Vec::from).collect()
            }
            // The last two are ParaView's.
            _ => vec![
                vec!["x", "y", "z"],
                vec!["x", "y"],
                vec!["Points:0", "Points:1", "Points:2"],
                vec!["Points_0", "Points_1", "Points_2"],
            ],
        }
    }
}

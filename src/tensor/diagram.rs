//! Draws who holds what.

use std::collections::BTreeSet;

use super::shard_tensor::ShardTensor;
use crate::sharding::grid;

impl ShardTensor {
    /// A table of the ranks that hold each block, with the first sharded dim down and the second
    /// across. Does not communicate.
    ///
    /// ```text
    /// ShardTensor(f32 [5, 8] as [Shard(0) shares [3, 2], Replicate] on mesh [data = 2, model = 2])
    ///             all
    /// dim 0 0..3  ranks 0, 1
    /// dim 0 3..5  ranks 2, 3
    /// ```
    pub fn diagram(&self) -> String {
        let (mesh, mut axes) =
            (self.mesh(), (0..self.rank()).filter_map(|dim| self.sharding().axis_of(dim)));
        let (down, across) = (axes.next(), axes.next());
        let parts = |axis: Option<usize>| 0..axis.map_or(1, |axis| mesh.shape()[axis]);
        let title = |axis: Option<usize>, part| match axis
            .and_then(|axis| self.spec.axes()[axis].sharded())
        {
            Some((dim, split)) if split.is_scattered() => {
                format!("dim {dim} {} ids", split.share(part))
            }
            Some((dim, split)) => format!("dim {dim} {:?}", split.span(part)),
            None => "all".to_owned(),
        };
        let holders = |row, column| {
            let holds = |cell: &usize| {
                let at = grid::coordinate(*cell, mesh.shape());
                down.is_none_or(|axis| at[axis] == row)
                    && across.is_none_or(|axis| at[axis] == column)
            };
            let ranks: BTreeSet<usize> =
                (0..mesh.size()).filter(holds).map(|cell| mesh.ranks()[cell]).collect();
            let names: Vec<String> = ranks.iter().map(usize::to_string).collect();
            format!("{} {}", if names.len() == 1 { "rank" } else { "ranks" }, names.join(", "))
        };
        let mut table = vec![
            [String::new()]
                .into_iter()
                .chain(parts(across).map(|part| title(across, part)))
                .collect::<Vec<_>>(),
        ];
        for row in parts(down) {
            table.push(
                [title(down, row)]
                    .into_iter()
                    .chain(parts(across).map(|column| holders(row, column)))
                    .collect(),
            );
        }
        let width =
            |column: usize| table.iter().map(|row| row[column].len()).max().unwrap_or(0) + 2;
        let line = |row: &Vec<String>| {
            row.iter()
                .enumerate()
                .map(|(column, cell)| format!("{cell:0$}", width(column)))
                .collect::<String>()
        };
        table.iter().fold(self.to_string(), |text, row| text + "\n" + line(row).trim_end())
    }
}

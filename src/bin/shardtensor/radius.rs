//! `shardtensor radius`.

use shardtensor::Result;

use crate::search::{Found, Search};

#[derive(clap::Args)]
pub struct Radius {
    /// The greatest distance of a neighbor, inclusive
    #[arg(short, long, value_name = "R", allow_negative_numbers = true)]
    radius: f64,
    /// Keep only the M nearest neighbors of each query
    #[arg(long, value_name = "M")]
    max_neighbors: Option<usize>,
    #[command(flatten)]
    search: Search,
}

impl Radius {
    pub fn run(&self) -> Result<()> {
        self.search.run(|points, queries, options| {
            let near = points.radius_with(
                queries,
                self.radius,
                &options.max_neighbors(self.max_neighbors),
            )?;
            let tensors = vec![
                ("offsets", near.offsets),
                ("indices", near.indices),
                ("distances", near.distances),
            ];
            Ok(Found { tensors, method: near.method })
        })
    }
}

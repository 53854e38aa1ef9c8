//! `shardtensor knn`.

use shardtensor::Result;

use crate::search::{Found, Search};

#[derive(clap::Args)]
pub struct Knn {
    /// How many neighbors each query gets
    #[arg(short)]
    k: usize,
    #[command(flatten)]
    search: Search,
}

impl Knn {
    pub fn run(&self) -> Result<()> {
        self.search.run(|points, queries, options| {
            let near = points.knn_with(queries, self.k, &options)?;
            Ok(Found {
                tensors: vec![("indices", near.indices), ("distances", near.distances)],
                method: near.method,
            })
        })
    }
}

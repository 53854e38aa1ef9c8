//! `shardtensor info`.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use shardtensor::io::ReadOptions;
use shardtensor::{Result, World};

use crate::Job;
use crate::extent::Extent;
use crate::input::Input;
use crate::progress::{stage, tell};

#[derive(clap::Args)]
pub struct Info {
    /// A point cloud, tensor, mesh or graph
    file: PathBuf,
    /// Take the rows of a .csv, .tsv or .txt file as edges
    #[arg(long)]
    edge_list: bool,
    #[command(flatten)]
    job: Job,
    #[command(flatten)]
    input: Input,
}

/// The keys of a cloud are always there, and null where they do not apply.
#[derive(Default, Serialize)]
struct Summary {
    points: Option<usize>,
    dtype: Option<&'static str>,
    min: Option<Vec<f64>>,
    max: Option<Vec<f64>>,
    fields: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cell_fields: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    shape: Option<Vec<usize>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    non_finite: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    source_nodes: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    edges: Option<usize>,
}

impl Info {
    pub fn run(&self) -> Result<()> {
        self.job.run(|world| Ok(stage(world, "reading", || self.summarize(world))?.0))
    }

    fn summarize(&self, world: &World) -> Result<Summary> {
        let options =
            if self.edge_list { ReadOptions::new().edge_list() } else { ReadOptions::new() };
        let file = self.input.open(&self.file, world, options)?;
        let fields = file.field_names().into_iter().map(String::from).collect();
        let cell_fields = file.cell_field_names().into_iter().map(String::from).collect();
        let mut summary = Summary { fields, cell_fields, ..Summary::default() };

        let tensor = match &self.input.tensor {
            Some(name) => Some(file.field(name)?),
            None => file.has_points().then(|| file.tensor()).transpose()?,
        };
        if let Some(tensor) = tensor {
            summary.dtype = Some(tensor.dtype().as_str());
            summary.shape = Some(tensor.dims().to_vec());
            if let [count, (1..)] = *tensor.dims() {
                let Extent { bounds, non_finite } = Extent::of(&tensor)?;
                (summary.min, summary.max) = bounds.map(|[min, max]| (min, max)).unzip();
                (summary.points, summary.non_finite) = (Some(count), Some(non_finite));
            }
        }
        match file.has_edges().then(|| file.edges()) {
            Some(Ok(edges)) => {
                summary.nodes = Some(edges.destination_count);
                summary.source_nodes =
                    Some(edges.source_count).filter(|&count| count != edges.destination_count);
                summary.edges = Some(edges.sources.elem_count());
            }
            // The points of a mesh are of use without its cells.
            Some(Err(error @ shardtensor::Error::File { .. })) if file.has_points() => {
                tell(world, format_args!("warning: {error}"));
            }
            Some(Err(error)) => return Err(error),
            None => {}
        }
        Ok(summary)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn show(value: &Option<impl fmt::Debug>) -> Option<String> {
            value.as_ref().map(|value| format!("{value:?}"))
        }

        let lines = [
            ("points", show(&self.points)),
            ("shape", show(&self.shape)),
            ("dtype", self.dtype.map(String::from)),
            ("min", show(&self.min)),
            ("max", show(&self.max)),
            ("non-finite", show(&self.non_finite.filter(|&count| count > 0))),
            ("nodes", show(&self.nodes)),
            ("source nodes", show(&self.source_nodes)),
            ("edges", show(&self.edges)),
            ("fields", Some(format!("{:?}", self.fields))),
            ("cell fields", show(&Some(&self.cell_fields).filter(|names| !names.is_empty()))),
        ];
        let lines =
            lines.into_iter().filter_map(|(name, value)| Some(format!("{name:13}{}", value?)));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}

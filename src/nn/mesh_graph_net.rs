//! MeshGraphNet (Pfaff and others, 2021).

use super::activation::Activation;
use super::layers::Mlp;
use super::module::Module;
use super::weights::Weights;
use crate::autograd::recompute;
use crate::error::{Result, ensure};
use crate::graph::{Aggregation, Graph};
use crate::tensor::ShardTensor;

/// One round of MeshGraphNet's message passing:
///
/// ```text
/// e += edge_mlp([e, x[source], x[destination]])
/// x += node_mlp([x, the sum of e over incoming edges])
/// ```
#[derive(Clone, Debug)]
pub struct MeshGraphBlock {
    edge: Mlp,
    node: Mlp,
    width: usize,
}

impl MeshGraphBlock {
    /// A block whose features and hidden layers all have one width, with each MLP's weights under
    /// a prefix of its own.
    pub fn new(width: usize, of_edges: &Weights, of_nodes: &Weights) -> Result<Self> {
        let mlp = |inputs, weights| {
            Mlp::with_norm(&[width.saturating_mul(inputs), width, width, width], weights)
        };
        Ok(Self { edge: mlp(3, of_edges)?, node: mlp(2, of_nodes)?, width })
    }

    /// Sets the activation of both MLPs, which starts as a ReLU.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self {
            edge: self.edge.activation(activation),
            node: self.node.activation(activation),
            ..self
        }
    }

    /// The new destination and edge features. Unless the graph is bipartite, pass the nodes' twice.
    /// Communicates one halo.
    #[track_caller]
    pub fn forward(
        &self,
        graph: &Graph,
        sources: &ShardTensor,
        destinations: &ShardTensor,
        edges: &ShardTensor,
    ) -> Result<[ShardTensor; 2]> {
        // A linear layer on features side by side is a sum of layers on each, so nothing is joined,
        // and a node's term is computed once and not once for each of its edges.
        let term = |mlp: &Mlp, index: usize, x: &ShardTensor| {
            let bias = mlp.first().bias().filter(|_| index == 0).map(|bias| bias.tensor());
            x.linear(
                &mlp.first().weight().tensor().narrow(1, index * self.width, self.width)?,
                bias.as_ref(),
            )
        };
        let (from, to) = (term(&self.edge, 1, sources)?, term(&self.edge, 2, destinations)?);
        let (along, activation) = (term(&self.edge, 0, edges)?, self.edge.activation);
        let hidden = match activation {
            Activation::Relu => graph.join_ends(&from, &to, &along)?,
            _ => activation.forward(
                &(graph.gather_sources(&from)? + graph.gather_destinations(&to)? + &along)?,
            )?,
        };
        drop((from, to, along));
        let edges = self.edge.forward_from(1, &hidden, Some(edges))?;
        let incoming = graph.aggregate(&edges, Aggregation::Sum)?;
        let hidden = (term(&self.node, 1, &incoming)? + term(&self.node, 0, destinations)?)?
            .apply(&activation)?;
        Ok([self.node.forward_from(1, &hidden, Some(destinations))?, edges])
    }
}

/// Encoders for nodes and edges, some [`MeshGraphBlock`]s, and a decoder.
///
/// The weights are under `node_enc`, `edge_enc`, `edge.N`, `node.N` and `dec`, each an [`Mlp`] with
/// two hidden layers.
#[derive(Clone, Debug)]
pub struct MeshGraphNet {
    encoders: [Mlp; 2],
    blocks: Vec<MeshGraphBlock>,
    decoder: Mlp,
    recompute: bool,
}

impl MeshGraphNet {
    /// A model from node and edge features of these widths to `outputs` for each node.
    pub fn new(
        node_inputs: usize,
        edge_inputs: usize,
        outputs: usize,
        hidden: usize,
        layers: usize,
        weights: &Weights,
    ) -> Result<Self> {
        ensure!(layers <= 1 << 12, "MeshGraphNet", "{layers} layers are beyond the limit of 4096");
        let encoder =
            |inputs, name| Mlp::with_norm(&[inputs, hidden, hidden, hidden], &weights.pp(name));
        let block = |layer| {
            MeshGraphBlock::new(
                hidden,
                &weights.pp("edge").pp(layer),
                &weights.pp("node").pp(layer),
            )
        };
        Ok(Self {
            encoders: [encoder(node_inputs, "node_enc")?, encoder(edge_inputs, "edge_enc")?],
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            decoder: Mlp::new(&[hidden, hidden, hidden, outputs], &weights.pp("dec"))?,
            recompute: false,
        })
    }

    /// Sets the activation of every MLP, which starts as a ReLU.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self {
            encoders: self.encoders.map(|encoder| encoder.activation(activation)),
            blocks: self.blocks.into_iter().map(|block| block.activation(activation)).collect(),
            decoder: self.decoder.activation(activation),
            ..self
        }
    }

    /// Whether each block is [recomputed](crate::recompute) in backward, to save memory.
    #[must_use]
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// The output for each node. Communicates one halo for each block.
    #[track_caller]
    pub fn forward(
        &self,
        graph: &Graph,
        nodes: &ShardTensor,
        edges: &ShardTensor,
    ) -> Result<ShardTensor> {
        let x = self.encoders[0].forward(&nodes.redistribute(graph.destinations())?)?;
        let e = self.encoders[1].forward(&edges.redistribute(graph.edges())?)?;
        let [x, _] = self.blocks.iter().try_fold([x, e], |[x, e], block| {
            let (block, graph) = (block.clone(), graph.clone());
            let round = move |[x, e]: [&ShardTensor; 2]| block.forward(&graph, x, x, e);
            if self.recompute { recompute([&x, &e], round) } else { round([&x, &e]) }
        })?;
        self.decoder.forward(&x)
    }
}

//! Picks rows or elements by index, and adds them back. Only what is asked for moves, once to
//! each rank that asks.

use crate::candle::shape::Dim;
use crate::candle::{DType, Shape};
use crate::dispatch::{Backward, Handler, Keep, Op, Outputs, call, check_count, check_numbers};
use crate::rules::{Pick, Picks};
use crate::{Error, Result, ShardTensor, Spec, register};

/// Moves the output's gradient the other way, along the handler's route if it saved one.
fn back(
    op: &'static str,
    pick: Pick,
    dim: usize,
    backward: &Backward,
    reverse: fn(&Picks, &ShardTensor) -> Result<ShardTensor>,
) -> Result<ShardTensor> {
    match backward.saved::<Picks>() {
        Some(picks) => reverse(picks, &backward.grad()?),
        None => reverse(
            &Picks::new(op, pick, backward.spec(0)?, dim, backward.input(1)?, None)?,
            &backward.grad()?,
        ),
    }
}

macro_rules! routed_ops {
    ($($pick:expr => #[$take_doc:meta] $Take:ident $take:literal, #[$add_doc:meta] $Add:ident $add:literal;)+) => {$(
        #[$take_doc]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $Take {
            /// The dim that the indices count along.
            pub dim: usize,
        }

        impl Op for $Take {
            const NAME: &str = $take;

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                check_count($take, inputs, 2)?;
                $pick.shape($take, inputs[0], self.dim, inputs[1]).map(drop)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                Some(vec![($pick.shape($take, inputs[0], self.dim, inputs[1]).ok()?, inputs[0].dtype())])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                backward.each(|_| {
                    if !backward.is_recorded() {
                        return back($take, $pick, self.dim, backward, Picks::add);
                    }
                    let table = backward.spec(0)?;
                    let zeros = ShardTensor::zeros(table.shape(), table.dtype(), table.mesh(), table.sharding().reduced())?;
                    call($Add { dim: self.dim }, &[&zeros, backward.input(1)?, &backward.grad()?])
                })
            }

            fn keep(&self) -> Keep {
                Keep::Input(1)
            }
        }

        #[$add_doc]
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $Add {
            /// The dim that the indices count along.
            pub dim: usize,
        }

        impl Op for $Add {
            const NAME: &str = $add;

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                check_count($add, inputs, 3)?;
                check_numbers($add, &[inputs[0], inputs[2]], 2)?;
                let (picked, source) = ($pick.shape($add, inputs[0], self.dim, inputs[1])?, inputs[2].shape());
                if *source != picked {
                    return Err(Error::invalid($add, format!("the source must have shape {picked:?}, but has {source:?}")));
                }
                Ok(())
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                Some(vec![(inputs[0].shape().clone(), inputs[0].dtype())])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                backward.each(|input| match input {
                    0 => backward.grad(),
                    _ if backward.is_recorded() => call($Take { dim: self.dim }, &[&backward.grad()?, backward.input(1)?]),
                    _ => back($add, $pick, self.dim, backward, Picks::take),
                })
            }

            fn keep(&self) -> Keep {
                Keep::Input(1)
            }
        }

        register!(
            Handler::<$Take>::new("routed", |op, inputs| take($take, $pick, op.dim, inputs)),
            Handler::<$Add>::new("routed", |op, inputs| add($add, $pick, op.dim, inputs)),
        );
    )+};
}

routed_ops! {
    Pick::Row =>
        /// The rows of its first input at the indices in its second.
        IndexSelect "index_select",
        /// Its first input, with the rows of its third added at the indices in its second.
        IndexAdd "index_add";
    Pick::Element =>
        /// The elements of its first input at the indices in its second.
        Gather "gather",
        /// Its first input, with the elements of its third added at the indices in its second.
        ScatterAdd "scatter_add";
}

fn take(op: &'static str, pick: Pick, dim: usize, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let routed = Picks::new(op, pick, inputs[0].spec(), dim, inputs[1], None)?;
    Ok(Outputs::from(routed.take(inputs[0])?).save(routed))
}

fn add(op: &'static str, pick: Pick, dim: usize, inputs: &[&ShardTensor]) -> Result<Outputs> {
    let routed = Picks::new(op, pick, inputs[0].spec(), dim, inputs[1], Some(inputs[2].spec()))?;
    Ok(Outputs::from(inputs[0].add(&routed.add(inputs[2])?)?).save(routed))
}

impl ShardTensor {
    /// The rows along a dim at a vector of global indices. The result is sharded like the indices,
    /// or evenly if they are replicated and the dim is sharded. Communicates the rows that are on
    /// other ranks. An index out of range fails the job.
    #[track_caller]
    pub fn index_select(&self, indices: &Self, dim: impl Dim) -> Result<Self> {
        call(IndexSelect { dim: self.dim_index(IndexSelect::NAME, dim)? }, &[self, indices])
    }

    /// Adds the rows of `source` along a dim at a vector of global indices. Communicates one sum
    /// for each row that is on another rank.
    #[track_caller]
    pub fn index_add(&self, indices: &Self, source: &Self, dim: impl Dim) -> Result<Self> {
        call(IndexAdd { dim: self.dim_index(IndexAdd::NAME, dim)? }, &[self, indices, source])
    }

    /// For each element of `indices`, the element of `self` in its place but at that index along
    /// a dim. Communicates the elements that are on other ranks.
    #[track_caller]
    pub fn gather(&self, indices: &Self, dim: impl Dim) -> Result<Self> {
        let (dim, mut table) = (self.dim_index(Gather::NAME, dim)?, self.clone());
        // As in candle, the indices may be shorter along the other dims.
        for (other, (&len, &wanted)) in self.dims().iter().zip(indices.dims()).enumerate() {
            if other != dim && wanted < len {
                table = table.narrow(other, 0, wanted)?;
            }
        }
        call(Gather { dim }, &[&table, indices])
    }

    /// The reverse of [`gather`](Self::gather): adds each element of `source` at its index along a
    /// dim. Communicates one sum for each element that is on another rank.
    #[track_caller]
    pub fn scatter_add(&self, indices: &Self, source: &Self, dim: impl Dim) -> Result<Self> {
        call(ScatterAdd { dim: self.dim_index(ScatterAdd::NAME, dim)? }, &[self, indices, source])
    }

    /// The rows of a table at ids of any shape. Communicates as [`index_select`](Self::index_select).
    #[track_caller]
    pub fn embedding(&self, ids: &Self) -> Result<Self> {
        self.index_select(&ids.flatten_all()?, 0)?
            .reshape(ids.shape().clone().extend(&self.dims()[1..]))
    }
}

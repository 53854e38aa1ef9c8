//! Linear interpolation from a grid to points, and its transpose. Each is the other's gradient, and the
//! gradient in the points is the same interpolation with differentiated weights.

mod plan;

use candle_core::{DType, Shape};

use self::plan::{Plan, value_dims};
use crate::dispatch::{
    Backward, Cast, Handler, Keep, Op, Outputs, call, check_count, check_floats,
};
use crate::error::{Result, ensure};
use crate::local::number::accumulator;
use crate::register;
use crate::rules::boundary::Boundary;
use crate::sharding::Sharding;
use crate::tensor::{ShardTensor, Spec};

/// Interpolates its first input, a grid, at the points in its second.
#[derive(Debug)]
#[non_exhaustive]
pub struct GridSample {
    /// What lies outside the grid.
    pub padding: Boundary,
    /// Whether -1 and 1 are the centers of the outer cells, or else their outer edges.
    pub align_corners: bool,
}

/// Adds its first input, the values at the points in its second, into a grid of zeros.
#[derive(Debug)]
#[non_exhaustive]
pub struct GridSplat {
    /// The op of which it is the transpose.
    pub of: GridSample,
    /// That of the grid.
    pub shape: Shape,
    /// That of the grid.
    pub sharding: Sharding,
}

/// A derivative of [`GridSample`] in the points, or its transpose. Only [`grad`](crate::grad) calls it.
#[derive(Debug)]
#[non_exhaustive]
pub struct GridSlope(Settings);

/// What any of the three does.
#[derive(Clone, Debug)]
struct Settings {
    padding: Boundary,
    align_corners: bool,
    /// A bit for each coordinate in which the weights are differentiated.
    slopes: usize,
    /// The grid, if that is the result.
    onto: Option<(Shape, Sharding)>,
}

impl GridSample {
    fn settings(&self) -> Settings {
        Settings { padding: self.padding, align_corners: self.align_corners, slopes: 0, onto: None }
    }
}

impl GridSplat {
    fn settings(&self) -> Settings {
        Settings { onto: Some((self.shape.clone(), self.sharding.clone())), ..self.of.settings() }
    }
}

impl GridSlope {
    fn settings(&self) -> &Settings {
        &self.0
    }
}

macro_rules! ops {
    ($($Op:ident $name:literal),+) => {$(
        impl Op for $Op {
            const NAME: &str = $name;

            // 16 bits would move a point by cells, and the dtypes need not agree.
            fn cast(&self) -> Cast {
                Cast::Never
            }

            fn check(&self, inputs: &[&Spec]) -> Result<()> {
                self.settings().check($name, inputs)
            }

            fn outputs(&self, inputs: &[&Spec]) -> Option<Vec<(Shape, DType)>> {
                let shape = match &self.settings().onto {
                    Some((shape, _)) => shape.clone(),
                    None => value_dims(inputs[0].dims(), inputs[1].dims()).into(),
                };
                Some(vec![(shape, inputs[0].dtype())])
            }

            fn gradient(&self, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
                self.settings().gradient($name, backward)
            }

            fn keep(&self) -> Keep {
                Keep::Inputs
            }
        }

        register!(Handler::<$Op>::new("routed", |op, inputs| op.settings().routed($name, inputs)));
    )+};
}

ops!(GridSample "grid_sample", GridSplat "grid_splat", GridSlope "grid_slope");

impl Settings {
    /// The spec of the grid, from that of the first input.
    fn grid(&self, op: &'static str, x: &Spec) -> Result<Spec> {
        match self.onto.clone() {
            Some((shape, sharding)) => Spec::resolve(op, shape, x.dtype(), x.mesh(), sharding),
            None => Ok(x.clone()),
        }
    }

    fn check(&self, op: &'static str, inputs: &[&Spec]) -> Result<()> {
        check_count(op, inputs, 2)?;
        inputs.chunks(1).try_for_each(|input| check_floats(op, input, 1))?;
        let grid = self.grid(op, inputs[0])?;
        let (grid, points) = (grid.dims(), inputs[1].dims());
        ensure!(
            (3..=5).contains(&grid.len()) && !grid[2..].contains(&0),
            op,
            "the grid must be [batch, channels, 1 to 3 spatial dims..] with no spatial dim empty, but is {grid:?}"
        );
        let (batch, coordinates) = (grid[0], grid.len() - 2);
        ensure!(
            matches!(points, &[first, .., last] if (first, last) == (batch, coordinates)),
            op,
            "points in the grid {grid:?} must be [{batch}, any dims.., {coordinates}], but are {points:?}"
        );
        let (values, wanted) = (inputs[0].dims(), value_dims(grid, points));
        ensure!(
            self.onto.is_none() || values == wanted,
            op,
            "the values for the grid {grid:?} at the points {points:?} must be {wanted:?}, but are {values:?}"
        );
        Ok(())
    }

    fn plan(&self, op: &'static str, x: &Spec, points: &ShardTensor) -> Result<Plan> {
        let values = self.onto.is_some().then_some(x);
        Plan::new(op, &self.grid(op, x)?, points, values, (self.padding, self.align_corners))
    }

    fn routed(&self, op: &'static str, inputs: &[&ShardTensor]) -> Result<Outputs> {
        let (x, plan) = (inputs[0], self.plan(op, inputs[0].spec(), inputs[1])?);
        let result = match self.onto {
            Some(_) => plan.splat(x, self.slopes)?.moved(&self.grid(op, x.spec())?)?,
            None => plan.sample(&plan.fetch(x)?, self.slopes)?,
        };
        Ok(Outputs::from(result).save(plan))
    }

    fn gradient(&self, op: &'static str, backward: &Backward) -> Result<Vec<Option<ShardTensor>>> {
        let (x, points, g) = (backward.input(0)?, backward.input(1)?, &backward.grad()?);
        let (grid, values) = if self.onto.is_some() { (g, x) } else { (x, g) };
        if backward.is_recorded() {
            let onto = self.onto.is_none().then(|| (x.shape().clone(), x.sharding().reduced()));
            return backward.each(|input| match input {
                0 => Self { onto: onto.clone(), ..*self }.call(g, points),
                _ => self.composed_pulls(grid, points, values),
            });
        }
        let fresh;
        let plan = match backward.saved::<Plan>() {
            Some(plan) => plan,
            None => {
                fresh = self.plan(op, x.spec(), points)?;
                &fresh
            }
        };
        let of_grid =
            (self.onto.is_none() && backward.needs(0)).then(|| plan.splat(g, self.slopes));
        let mut gradients = vec![of_grid.transpose()?, None];
        if self.onto.is_some() || backward.needs(1) {
            let cells = plan.fetch(grid)?;
            if self.onto.is_some() && backward.needs(0) {
                gradients[0] = Some(plan.sample(&cells, self.slopes)?);
            }
            if backward.needs(1) {
                gradients[1] = Some(plan.pulls(&cells, values, self.slopes)?);
            }
        }
        Ok(gradients)
    }

    /// [`Plan::pulls`] in ops.
    fn composed_pulls(
        &self,
        grid: &ShardTensor,
        points: &ShardTensor,
        values: &ShardTensor,
    ) -> Result<ShardTensor> {
        let (wide, last) = (accumulator(grid.dtype()), points.rank() - 1);
        let (grid, values) = (grid.to_dtype(wide)?.reduced()?, values.to_dtype(wide)?.reduced()?);
        let pull = |coordinate: usize| {
            if self.slopes >> coordinate & 1 == 1 {
                return points.with_edge(None).narrow(last, 0, 1)?.zeros_like();
            }
            let slope = Self { slopes: self.slopes | 1 << coordinate, onto: None, ..*self };
            let terms = slope.call(&grid, points)?.mul(&values)?;
            terms.sum(1)?.unsqueeze(last)?.to_dtype(points.dtype())
        };
        ShardTensor::cat(&(0..points.dims()[last]).map(pull).collect::<Result<Vec<_>>>()?, last)
    }

    /// Runs the op that has these settings.
    fn call(self, x: &ShardTensor, points: &ShardTensor) -> Result<ShardTensor> {
        let of = GridSample { padding: self.padding, align_corners: self.align_corners };
        match self.onto {
            _ if self.slopes != 0 => call(GridSlope(self), &[x, points]),
            Some((shape, sharding)) => call(GridSplat { of, shape, sharding }, &[x, points]),
            None => call(of, &[x, points]),
        }
    }
}

impl ShardTensor {
    /// Interpolates this `[batch, channels, 1 to 3 spatial dims..]` grid linearly at `points`, as PyTorch
    /// does. They are `[batch, any dims.., coordinates]`, and the result is `[batch, channels, any dims..]`.
    ///
    /// The first coordinate is along the last spatial dim. -1 and 1 are the centers of the outer cells if
    /// `align_corners`, and else their outer edges. A point that is not finite gives NaN. Communicates
    /// the cells that the points touch, once to each rank that wants them.
    ///
    /// ```
    /// # use shardtensor::{Boundary, Launcher, Placement::Shard, ShardTensor, candle::Tensor};
    /// Launcher::new().ranks(2).run(|world| {
    ///     let (mesh, device) = (world.mesh(), world.device());
    ///     let grid = ShardTensor::from_full(&Tensor::new(&[[[0f32, 10., 30.]]], device)?, &mesh, &[Shard(2)])?;
    ///     let points = ShardTensor::from_full(&Tensor::new(&[[[0.5f32], [-0.5]]], device)?, &mesh, &[Shard(1)])?;
    ///     let values = grid.grid_sample(&points, Boundary::Zeros, true)?;
    ///     assert_eq!(values.full_tensor()?.to_vec3::<f32>()?, [[[20., 5.]]]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), shardtensor::Error>(())
    /// ```
    #[track_caller]
    pub fn grid_sample(
        &self,
        points: &Self,
        padding: Boundary,
        align_corners: bool,
    ) -> Result<Self> {
        call(GridSample { padding, align_corners }, &[self, points])
    }

    /// The transpose of [`grid_sample`](Self::grid_sample): adds these `[batch, channels, any dims..]`
    /// values at `points` into a grid of zeros with this shape and sharding. A point that is not finite
    /// adds nothing. Communicates one sum for each touched cell of another rank.
    #[track_caller]
    pub fn grid_splat(
        &self,
        points: &Self,
        shape: impl Into<Shape>,
        sharding: impl Into<Sharding>,
        padding: Boundary,
        align_corners: bool,
    ) -> Result<Self> {
        let of = GridSample { padding, align_corners };
        call(GridSplat { of, shape: shape.into(), sharding: sharding.into() }, &[self, points])
    }
}

//! The grid that a convolution reads, whose halo may still be on its way.

use std::cell::RefCell;
use std::rc::Rc;

use candle_core::Device;

use super::geometry::Piece;
use crate::error::Result;
use crate::local::copy::contiguous;
use crate::local::kernel::Movable;

type Arrival = Box<dyn FnOnce() -> Result<Vec<Piece>>>;

/// Clones wait for one arrival.
#[derive(Clone)]
pub(crate) struct Source {
    /// Contiguous. It may be empty.
    pub(super) own: Piece,
    state: Rc<RefCell<(Option<Arrival>, Vec<Piece>)>>,
}

impl Source {
    /// `start` gets the rank's own piece, and begins to fetch. What it gives waits for all pieces that are
    /// needed, which lie either within the own one or outside it.
    pub fn new<A: FnOnce() -> Result<Vec<Piece>> + 'static>(
        own: Piece,
        start: impl FnOnce(Piece) -> Result<A>,
    ) -> Result<Self> {
        let own = own.packed()?;
        let arrival: Arrival = Box::new(start(own.clone())?);
        Ok(Self { own, state: Rc::new(RefCell::new((Some(arrival), Vec::new()))) })
    }

    /// Waits for the pieces. They are contiguous, and none is empty.
    pub(super) fn all(&self) -> Result<Vec<Piece>> {
        let (arrival, pieces) = &mut *self.state.borrow_mut();
        if let Some(arrival) = arrival.take() {
            let arrived = arrival()?.into_iter().filter(|piece| !piece.is_empty());
            *pieces = arrived.map(Piece::packed).collect::<Result<_>>()?;
        }
        Ok(pieces.clone())
    }

    /// Waits for those outside the own piece.
    pub(super) fn halo(&self) -> Result<Vec<Piece>> {
        let is_own = |piece: &Piece| {
            piece.block.iter().zip(&self.own.block).all(|(rows, own)| own.contains(&rows.start))
        };
        Ok(self.all()?.into_iter().filter(|piece| !is_own(piece)).collect())
    }
}

impl Movable for Source {
    fn move_to(&mut self, device: &Device) -> Result<()> {
        let mut pieces = self.all()?;
        pieces.move_to(device)?;
        self.state = Rc::new(RefCell::new((None, pieces)));
        self.own.move_to(device)
    }
}

impl Piece {
    pub(super) fn is_empty(&self) -> bool {
        self.values.elem_count() == 0
    }

    pub(super) fn packed(self) -> Result<Self> {
        Ok(Self { values: contiguous(&self.values)?, ..self })
    }
}

//! Row-major indexing of an N-D grid.

/// The coordinate of the `index`-th cell.
pub(crate) fn coordinate(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut coordinate = vec![0; shape.len()];
    for (at, &len) in coordinate.iter_mut().zip(shape).rev() {
        *at = index % len;
        index /= len;
    }
    coordinate
}

/// The index of the cell at a coordinate.
pub(crate) fn index(coordinate: &[usize], shape: &[usize]) -> usize {
    (coordinate.iter().zip(shape)).fold(0, |index, (at, len)| index * len + at)
}

/// The coordinates that differ from `origin` on `axes` alone, with the last of them fastest.
pub(crate) fn span(origin: &[usize], axes: &[usize], shape: &[usize]) -> Vec<Vec<usize>> {
    let lens: Vec<usize> = axes.iter().map(|&axis| shape[axis]).collect();
    let cell = |index| {
        let mut cell = origin.to_vec();
        for (&axis, at) in axes.iter().zip(coordinate(index, &lens)) {
            cell[axis] = at;
        }
        cell
    };
    (0..lens.iter().product()).map(cell).collect()
}

//! Times kiddo on a cloud against itself: `kiddo-peer FILE.npy f32|f64 knn K|radius R`.

use std::time::Instant;

use kiddo::{ImmutableKdTree, SquaredEuclidean};

macro_rules! seconds {
    ($float:ty, $bytes:expr, $job:expr, $size:expr) => {{
        let values = $bytes.as_chunks().0.iter();
        let values: Vec<$float> = values.map(|&x| <$float>::from_le_bytes(x)).collect();
        let points = values.as_chunks::<3>().0;
        let start = Instant::now();
        let tree = ImmutableKdTree::<$float, 3>::new_from_slice_parallel(points)?;
        let batch = tree.query_batch(points);
        // The results are not dropped within the time.
        if $job == "knn" {
            let nearest = batch.nearest_n::<SquaredEuclidean<$float>>($size.parse()?);
            std::mem::forget(std::hint::black_box(nearest.execute()));
        } else {
            let squared = $size.parse::<$float>()?.powi(2);
            let within = batch.within::<SquaredEuclidean<$float>>(squared);
            std::mem::forget(std::hint::black_box(within.execute()));
        }
        start.elapsed().as_secs_f64()
    }};
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, path, dtype, job, size] = &arguments[..] else {
        return Err("usage: kiddo-peer FILE.npy f32|f64 knn K|radius R".into());
    };
    let file = std::fs::read(path)?;
    let bytes = &file[10 + usize::from(u16::from_le_bytes([file[8], file[9]]))..];
    let seconds = match dtype.as_str() {
        "f32" => seconds!(f32, bytes, job, size),
        _ => seconds!(f64, bytes, job, size),
    };
    println!("{{\"seconds\": {seconds}}}");
    Ok(())
}

// A thread for each element of `y`, whose planes are 2 rows and 2 columns smaller than those of `wide`.
template <class T> __device__ void laplacian(Span<const T> wide, Span<T> y, i64 height, i64 width) {
    const i64 at = thread_index(), row = at / width, pitch = width + 2;
    const i64 middle = (row + row / height * 2 + 1) * pitch + at % width + 1;
    y[at] = wide[middle - pitch] + wide[middle + pitch] + wide[middle - 1] + wide[middle + 1] - 4 * wide[middle];
}

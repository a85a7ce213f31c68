/* Linear algebra, read once for each precision. `routine` is an address in torch's BLAS or LAPACK,
   to which a row-major matrix is its transpose. Like every routine, these return whether to go on. */

/* out = a b. Each of a and b lies by rows or else is `flipped`, with its rows `down` apart. */
static inline int F(product)(real *out, real *a, real *b, i64 routine, int rows, int inner,
                             int columns, int a_flipped, int a_down, int b_flipped, int b_down) {
    real one = 1, zero = 0;
    ((void (*)(char *, char *, int *, int *, int *, real *, real *, int *, real *, int *, real *,
               real *, int *))routine)(b_flipped ? "T" : "N", a_flipped ? "T" : "N", &columns, &rows,
                                       &inner, &one, b, &b_down, a, &a_down, &zero, out, &columns);
    return 1;
}

/* The same where b is a vector, whose entries lie `step` apart. */
static inline int F(product_with_vector)(real *out, real *a, real *b, i64 routine, int rows,
                                         int inner, int flipped, int down, int step) {
    real one = 1, zero = 0;
    int unit = 1;
    ((void (*)(char *, int *, int *, real *, real *, int *, real *, int *, real *, real *,
               int *))routine)(flipped ? "N" : "T", flipped ? &rows : &inner, flipped ? &inner : &rows,
                               &one, a, &down, b, &step, &zero, out, &unit);
    return 1;
}

/* Solves a x = b in place, where x lies by rows. */
static inline int F(large_solve)(real *x, real *a, i64 routine, int size, int columns, int upper,
                                 int flipped, int down, int unit_diagonal) {
    real one = 1;
    ((void (*)(char *, char *, char *, char *, int *, int *, real *, real *, int *, real *,
               int *))routine)("R", upper == flipped ? "U" : "L", flipped ? "T" : "N",
                               unit_diagonal ? "U" : "N", &columns, &size, &one, a, &down, x, &columns);
    return 1;
}

/* Forward substitution, in place. */
static inline int F(solve)(real *x, const real *a, i64 size, i64 step, i64 down, i64 across,
                           int unit_diagonal) {
    for (i64 i = 0; i < size; i++) {
        real rest = x[i * step];
        for (i64 j = 0; j < i; j++) rest -= a[i * down + j * across] * x[j * step];
        x[i * step] = unit_diagonal ? rest : rest / a[i * (down + across)];
    }
    return 1;
}

/* Both work in place on a lower triangle, and stop at a pivot that they leave not positive. */
static inline int F(large_cholesky)(real *a, i64 routine, int size) {
    int failed;
    ((void (*)(char *, int *, real *, int *, int *))routine)("U", &size, a, &size, &failed);
    if (failed > 0) a[(failed - 1) * (size + 1LL)] = 0;
    return 1;
}

static inline int F(cholesky)(real *a, i64 size) {
    for (i64 j = 0; j < size; j++)
        for (i64 i = j; i < size; i++) {
            real rest = a[i * size + j];
            for (i64 k = 0; k < j; k++) rest -= a[i * size + k] * a[j * size + k];
            a[i * size + j] = i > j ? rest / a[j * size + j] : rest > 0 ? __builtin_sqrt(rest) : rest;
            if (i == j && !(rest > 0)) return 1;
        }
    return 1;
}

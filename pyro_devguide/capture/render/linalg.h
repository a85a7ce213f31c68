/* Small linear algebra, read twice like functions.h. Sizes and strides are constants at each call.

   A compiler keeps the totals of a product in registers only if it is told how. Where a tile would
   pass the edge of a matrix, it is moved back to overlap the one before. */

typedef real F(dg_wide) __attribute__((vector_size(32), aligned(sizeof(real)), may_alias));
typedef real F(dg_four) __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));

/* out[j] = sum of a[k * step] * b[k * down + j], in blocks that keep the sum's digits. */
static inline void F(dg_combine_rows)(real *out, const real *a, const real *b, int64 inner,
                                      int64 columns, int64 step, int64 down) {
    typedef F(dg_wide) wide;
    const int64 lanes = 32 / sizeof(real), last = columns - lanes;
    for (int64 j = 0; j < columns; j += 4 * lanes) {
        int64 j0 = DG_MIN(j, last), j1 = DG_MIN(j + lanes, last);
        int64 j2 = DG_MIN(j + 2 * lanes, last), j3 = DG_MIN(j + 3 * lanes, last);
        wide s0 = {0}, s1 = {0}, s2 = {0}, s3 = {0};
        for (int64 block = 0; block < inner; block += 256) {
            wide t0 = {0}, t1 = {0}, t2 = {0}, t3 = {0};
            for (int64 k = block, end = DG_MIN(block + 256, inner); k < end; k++) {
                const real weight = a[k * step], *row = b + k * down;
                t0 += weight * *(wide *)(row + j0), t1 += weight * *(wide *)(row + j1);
                t2 += weight * *(wide *)(row + j2), t3 += weight * *(wide *)(row + j3);
            }
            s0 += t0, s1 += t1, s2 += t2, s3 += t3;
        }
        *(wide *)(out + j0) = s0, *(wide *)(out + j1) = s1;
        *(wide *)(out + j2) = s2, *(wide *)(out + j3) = s3;
    }
}

/* out[j] = sum of a[k] * b[j * across + k], for four j at a time. */
static inline void F(dg_dot_columns)(real *out, const real *a, const real *b, int64 inner,
                                     int64 columns, int64 across) {
    typedef F(dg_four) four;
    for (int64 next = 0; next < columns; next += 4) {
        int64 j = DG_MIN(next, columns - 4), k = 0;
        const real *b0 = b + j * across, *b1 = b0 + across, *b2 = b1 + across, *b3 = b2 + across;
        four t0 = {0}, t1 = {0}, t2 = {0}, t3 = {0};
        for (; k + 4 <= inner; k += 4) {
            four weights = *(four *)(a + k);
            t0 += weights * *(four *)(b0 + k), t1 += weights * *(four *)(b1 + k);
            t2 += weights * *(four *)(b2 + k), t3 += weights * *(four *)(b3 + k);
        }
        four u = (four){t0[0], t1[0], t0[1], t1[1]} + (four){t0[2], t1[2], t0[3], t1[3]};
        four v = (four){t2[0], t3[0], t2[1], t3[1]} + (four){t2[2], t3[2], t2[3], t3[3]};
        four totals = (four){u[0], u[1], v[0], v[1]} + (four){u[2], u[3], v[2], v[3]};
        for (; k < inner; k++) totals += a[k] * (four){b0[k], b1[k], b2[k], b3[k]};
        *(four *)(out + j) = totals;
    }
}

/* Forward substitution, in place. */
static inline void F(dg_solve)(real *x, const real *a, int64 size, int64 step, int64 down,
                               int64 across, int unit_diagonal) {
    for (int64 i = 0; i < size; i++) {
        real rest = x[i * step];
        for (int64 j = 0; j < i; j++) rest -= a[i * down + j * across] * x[j * step];
        x[i * step] = unit_diagonal ? rest : rest / a[i * (down + across)];
    }
}

/* In place, on a lower triangle. It stops at a pivot that is not positive, and leaves it there. */
static inline void F(dg_cholesky)(real *a, int64 size) {
    for (int64 j = 0; j < size; j++)
        for (int64 i = j; i < size; i++) {
            real rest = a[i * size + j];
            for (int64 k = 0; k < j; k++) rest -= a[i * size + k] * a[j * size + k];
            a[i * size + j] = i > j ? rest / a[j * size + j] : rest > 0 ? F(sqrt)(rest) : rest;
            if (i == j && !(rest > 0)) return;
        }
}

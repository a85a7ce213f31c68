/* The log densities of gradients.py and their gradients, written for speed: one pass over columns
   of data, constant terms left out, and the compiler's own vector maths. All priors are standard
   normals. */

#include <math.h>

#define COLUMNS 9
#define CLASSES 4
#define FEATURES 3
#define EACH_ROW _Pragma("omp simd reduction(+ : total)") for (long i = 0; i < rows; i++)

static double prior(const double *z, double *slopes, long size) {
    double total = 0;
    for (long j = 0; j < size; j++) total -= z[j] * z[j] / 2, slopes[j] = -z[j];
    return total;
}

static double dot(const double *a, const double *b, long rows) {
    double total = 0;
    EACH_ROW total += a[i] * b[i];
    return total;
}

double regression(const double *z, double *slopes, long rows, double **data, double *restrict work) {
    const double *x = data[0], *y = data[1], precision = exp(-2 * z[COLUMNS]);
    double total = 0, start = prior(z, slopes, COLUMNS + 1);
    EACH_ROW {
        double rest = y[i];
#pragma GCC unroll 9
        for (int j = 0; j < COLUMNS; j++) rest -= x[j * rows + i] * z[j];
        total += rest * rest, work[i] = rest;
    }
    for (int j = 0; j < COLUMNS; j++) slopes[j] += precision * dot(x + j * rows, work, rows);
    slopes[COLUMNS] += precision * total - rows;
    return start - precision * total / 2 - rows * z[COLUMNS];
}

double mixture(const double *z, double *slopes, long rows, double **data, double *work) {
    const double *y = data[0], share = 1 / (1 + exp(-z[4])), over[] = {exp(-z[2]), exp(-z[3])};
    const double first = log(1 - share) - z[2], second = log(share) - z[3];
    double total = 0, count = 0, m0 = 0, m1 = 0, s0 = 0, s1 = 0, start = prior(z, slopes, 5);
#pragma omp simd reduction(+ : total, count, m0, m1, s0, s1)
    for (long i = 0; i < rows; i++) {
        double d0 = (y[i] - z[0]) * over[0], d1 = (y[i] - z[1]) * over[1];
        double a = first - d0 * d0 / 2, b = second - d1 * d1 / 2, small = exp(-fabs(a - b));
        double r1 = (b > a ? 1 : small) / (1 + small), r0 = 1 - r1;
        total += (a > b ? a : b) + log(1 + small), count += r1;
        m0 += r0 * d0, m1 += r1 * d1, s0 += r0 * (d0 * d0 - 1), s1 += r1 * (d1 * d1 - 1);
    }
    slopes[0] += m0 * over[0], slopes[1] += m1 * over[1], slopes[2] += s0, slopes[3] += s1;
    slopes[4] += count - rows * share;
    return start + total;
}

double softmax(const double *z, double *slopes, long rows, double **data, double *restrict work) {
    const double *x = data[0], *y = data[1];
    double total = 0, start = prior(z, slopes, FEATURES * CLASSES);
    EACH_ROW {
        double a = 0, b = 0, c = 0, d = 0;
#pragma GCC unroll 3
        for (int j = 0; j < FEATURES; j++) {
            const double value = x[j * rows + i], *weights = z + j * CLASSES;
            a += value * weights[0], b += value * weights[1];
            c += value * weights[2], d += value * weights[3];
        }
        double top = fmax(fmax(a, b), fmax(c, d)), k = y[i];
        double ea = exp(a - top), eb = exp(b - top), ec = exp(c - top), ed = exp(d - top);
        double sum = ea + eb + ec + ed, share = 1 / sum;
        double ya = k == 0, yb = k == 1, yc = k == 2, yd = k == 3;
        total += ya * a + yb * b + yc * c + yd * d - top - log(sum);
        work[i] = ya - ea * share, work[rows + i] = yb - eb * share;
        work[2 * rows + i] = yc - ec * share, work[3 * rows + i] = yd - ed * share;
    }
    for (int j = 0; j < FEATURES * CLASSES; j++)
        slopes[j] += dot(x + j / CLASSES * rows, work + j % CLASSES * rows, rows);
    return start + total;
}

/* Both by Stirling's series, for a positive x. The C library has no vector form of either. */
static inline double log_gamma(double x, double *slope) {
    double z = x + 8, q = x * (x + 7), u = 1 / z, w = u * u, log_z = log(z);
    double low = q * (q + 6), high = (q + 10) * (q + 12);
    double steps = (2 * x + 7) * ((2 * q + 6) * high + (2 * q + 22) * low) / (low * high);
    *slope = log_z - u / 2 - steps -
             w * (1 / 12. - w * (1 / 120. - w * (1 / 252. - w * (1 / 240. - w * (1 / 132.)))));
    return (z - 0.5) * (log_z - 1) - log(low * high) +
           u * (1 / 12. - w * (1 / 360. - w * (1 / 1260. - w * (1 / 1680. - w * (1 / 1188.)))));
}

double counts(const double *z, double *slopes, long rows, double **data, double *restrict work) {
    const double *x = data[0], *group = data[1], *y = data[2], size = exp(z[1]), *levels = z + 2;
    double total = 0, by_size = 0, common, start = prior(z, slopes, 52);
    for (long i = 0; i < rows; i++) work[i] = levels[(int)group[i]];
#pragma omp simd reduction(+ : total, by_size)
    for (long i = 0; i < rows; i++) {
        double logit = work[i] + z[0] * x[i], small = exp(-fabs(logit)), slope;
        double log_rest = -fmax(logit, 0) - log(1 + small), sum = size + y[i];
        total += sum * log_rest + y[i] * logit + log_gamma(sum, &slope);
        by_size += log_rest + slope;
        work[i] = y[i] - sum * (logit > 0 ? 1 : small) / (1 + small);
    }
    for (long i = 0; i < rows; i++) slopes[2 + (int)group[i]] += work[i];
    total -= rows * log_gamma(size, &common);
    slopes[0] += dot(x, work, rows), slopes[1] += size * (by_size - rows * common);
    return start + total;
}

typedef double density(const double *, double *, long, double **, double *);

/* Each row of `results` gets a value and its gradient. */
void at_points(density *f, const double *points, double *results, long count, long size, long rows,
               double **data, double *work) {
    for (long p = 0; p < count; p++, results += size + 1)
        *results = f(points + p * size, results + 1, rows, data, work);
}

/* The functions that formulas call. This text is read twice, with `real` as double and then as
   float; F(name) adds C's suffix for that type.

   Vector forms of exp, log, pow, sin and cos have been in glibc since 2.22. The rest is written
   in terms of those and without branches, so that it is vectorised too. */

DG_VECTOR real F(exp)(real);
DG_VECTOR real F(log)(real);
DG_VECTOR real F(pow)(real, real);
DG_VECTOR real F(sin)(real);
DG_VECTOR real F(cos)(real);
real F(sqrt)(real), F(fabs)(real), F(floor)(real), F(ceil)(real), F(trunc)(real), F(rint)(real);
real F(erf)(real), F(erfc)(real), F(tan)(real), F(asin)(real), F(acos)(real), F(atan)(real);
real F(sinh)(real), F(cosh)(real), F(asinh)(real), F(acosh)(real);
real F(copysign)(real, real), F(fmod)(real, real), F(atan2)(real, real);

/* In both of these, the quotient cancels the error of rounding u (Goldberg, 1991). */
static inline real F(dg_log1p)(real x) {
    real u = 1 + x, result = F(log)(u) * (x / (u - 1));
    return (u == 1) | (u == DG_INF) ? x : result;
}

static inline real F(dg_expm1)(real x) {
    real u = F(exp)(x), near = F(fabs)(x) < 1 ? u : 2, result = (u - 1) * (x / F(log)(near));
    return u == 1 ? x : F(fabs)(x) < 1 ? result : u - 1;
}

static inline real F(dg_tanh)(real x) {
    real t = F(dg_expm1)(-2 * (F(fabs)(x) > 20 ? 20 : F(fabs)(x)));
    return F(copysign)(t / (t + 2), x);
}

static inline real F(dg_atanh)(real x) {
    return F(copysign)(F(dg_log1p)(2 * F(fabs)(x) / (1 - F(fabs)(x))) / 2, x);
}

static inline real F(dg_sigmoid)(real x) {
    real e = F(exp)(-F(fabs)(x));
    return (x < 0 ? e : 1) / (1 + e);
}

static inline real F(dg_log_sigmoid)(real x) {
    return (x < 0 ? x : 0) - F(dg_log1p)(F(exp)(-F(fabs)(x)));
}

static inline real F(dg_softplus)(real x, real beta, real threshold) {
    real smooth = -F(dg_log_sigmoid)(-(x * beta)) / beta;
    return x * beta > threshold ? x : smooth;
}

static inline real F(dg_softplus_slope)(real x, real threshold) {
    real slope = F(dg_sigmoid)(x);
    return x > threshold ? 1 : slope;
}

static inline real F(dg_silu_slope)(real x) {
    real s = F(dg_sigmoid)(x);
    return s * (1 + x * (1 - s));
}

static inline real F(dg_logaddexp)(real a, real b) {
    real result = DG_MAX(a, b) + F(dg_log1p)(F(exp)(-F(fabs)(a - b)));
    return (a == b) & (F(fabs)(a) == DG_INF) ? a : result;
}

static inline real F(dg_times_log)(real x, real y, real log_y) {
    return (x == 0) & (y == y) ? 0 : x * log_y;
}

static inline real F(dg_lerp)(real a, real b, real weight) {
    int near = F(fabs)(weight) < (real)0.5;
    return (near ? a : b) + (near ? weight : weight - 1) * (b - a);
}

static inline real F(dg_remainder)(real a, real b) {
    real r = F(fmod)(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

/* The gamma functions work in double. A negative x is reflected to y = 1 - x, and a y below 8 is
   moved up to z = y + 8, where Stirling's series is exact to rounding. With q = y (y + 7), the
   product y (y + 1) ... (y + 7) is q (q + 6) (q + 10) (q + 12). */
#define DG_PI 3.14159265358979323846

static inline real F(dg_lgamma)(real x) {
    double y = x < 0 ? 1.0 - x : x, z = y < 8 ? y + 8 : y, q = y * (y + 7), u = 1 / z, w = u * u;
    double product = y < 8 ? q * (q + 6) * (q + 10) * (q + 12) : 1;
    double sine = fabs(sin(DG_PI * (x - rint(x))));
    double series = 1 / 1188. - w * (691 / 360360. - w * (1 / 156.));
    series = 1 / 12. - w * (1 / 360. - w * (1 / 1260. - w * (1 / 1680. - w * series)));
    double result = (z - 0.5) * (log(z) - 1) + 0.41893853320467274178 + u * series -
                    log(product * (x < 0 ? DG_PI / sine : 1));
    return (x == 1) | (x == 2) ? 0 : x == -DG_INF ? DG_INF : x < 0 ? -result : result;
}

static inline real F(dg_digamma)(real x) {
    double y = x < 0 ? 1.0 - x : x, z = y < 8 ? y + 8 : y, q = y * (y + 7), u = 1 / z, w = u * u;
    double steps = (2 * y + 7) * ((2 * q + 6) / (q * (q + 6)) + (2 * q + 22) / ((q + 10) * (q + 12)));
    double r = x - rint(x), cotangent = sin(DG_PI * (0.5 - fabs(r))) / sin(DG_PI * r);
    double series = 1 / 132. - w * (691 / 32760. - w * (1 / 12.));
    series = 1 / 12. - w * (1 / 120. - w * (1 / 252. - w * (1 / 240. - w * series)));
    double result = log(z) - u / 2 - w * series - (y < 8 ? steps : 0);
    return x < 0 ? (r == 0 ? DG_NAN : result - DG_PI * cotangent) : result;
}

static inline real F(dg_trigamma)(real x) {
    double z = x < 0 ? 1.0 - x : x, steps = 0, sine = sin(DG_PI * (x - rint(x)));
    for (; z < 10; z++) steps += 1 / (z * z);
    double w = 1 / (z * z), series = 5 / 66. - w * (691 / 2730. - w * (7 / 6.));
    series = 1 / 6. - w * (1 / 30. - w * (1 / 42. - w * (1 / 30. - w * series)));
    double result = steps + w / 2 + (1 + w * series) / z;
    return x < 0 ? DG_PI * DG_PI / (sine * sine) - result : result;
}

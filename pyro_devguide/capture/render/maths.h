/* Functions of vectors, read once for each precision and number of lanes. They are written in the
   vector types of gcc and clang, which both lower for any CPU. Each has a quick path for the
   arguments that densities have, and mends the other lanes only if there are some. */

#define INLINE static inline __attribute__((always_inline))
#define SHARED static __attribute__((noinline)) /* Compiled once, however many calls there are. */
#define ALL(x) ((real)(x) - (reals){})
#define WHERE(flags, a, b) DG_WHERE(reals, words, (words)(flags), a, b)
#define PICK(single, twice) ((real)(BITS == 32 ? (single) : (twice)))
#define FRACTION (BITS == 32 ? 23 : 52)     /* The bits below the exponent. */
#define WHOLE PICK(0x1.8p23, 0x1.8p52)      /* Adding it leaves an integer in those bits. */
#define LEAST PICK(0x1p-126, 0x1p-1022)     /* Smaller numbers are subnormal. */
#define LOG_2 PICK(0x1.62ep-1, 0x1.62e42ffp-1) /* Short, so that its multiples are exact. */
#define LOG_2_REST PICK(0x1.0bfbe8e7bcd5ep-15, -0x1.718432a1b0e26p-35)
#define STEP(rest, x, c) FMA(rest, x, ALL(c))

#if defined(__AVX2__) && BITS * LANES == 256 && BITS == 32
#define X86(name) __builtin_ia32_##name##ps256
#elif defined(__AVX2__) && BITS * LANES == 256
#define X86(name) __builtin_ia32_##name##pd256
#elif defined(__SSE2__) && BITS * LANES == 128 && BITS == 32
#define X86(name) __builtin_ia32_##name##ps
#elif defined(__SSE2__) && BITS * LANES == 128
#define X86(name) __builtin_ia32_##name##pd
#endif

#if defined(X86) && defined(__FMA__) && DG_HAS(__builtin_elementwise_fma)
#define FMA(a, b, c) __builtin_elementwise_fma(a, b, c)
#elif defined(X86) && defined(__FMA__)
#define FMA(a, b, c) X86(vfmadd)(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

INLINE int F(any)(words flags) {
#ifdef X86
    return X86(movmsk)((reals)flags);
#else
    word found = 0;
#define LANE(l) found |= flags[l]
    EACH(LANE);
#undef LANE
    return found != 0;
#endif
}
#define ANY(flags) __builtin_expect(F(any)((words)(flags)), 0)

INLINE reals F(sqrt)(reals x) {
#if DG_HAS(__builtin_elementwise_sqrt)
    return __builtin_elementwise_sqrt(x);
#elif defined(X86)
    return X86(sqrt)(x);
#else
#define LANE(l) __builtin_sqrt(x[l])
    return (reals){EACH(LANE)};
#undef LANE
#endif
}

/* From one byte for each lane. */
INLINE words F(flags)(const u8 *bytes) {
    unsigned fours[2] = {0};
    __builtin_memcpy(fours, bytes, LANES);
#define FOUR(l) fours[l / 4]
#define BYTE(l) 1u << 8 * (l % 4)
    return (words)(((words){EACH(FOUR)} & (words){EACH(BYTE)}) != 0);
#undef FOUR
#undef BYTE
}

INLINE reals F(abs)(reals x) { return (reals)((words)x & ~(words)ALL(-0.0)); }

INLINE reals F(copysign)(reals x, reals sign) {
    return (reals)((words)F(abs)(x) | ((words)sign & (words)ALL(-0.0)));
}

/* With x = n log 2 + r, returns exp(r) - 1 by its series. `shifted` has n in its last bits. */
INLINE reals F(exp_rest)(reals x, reals *shifted) {
    *shifted = STEP(x, ALL(1.44269504088896340736), WHOLE);
    reals n = *shifted - WHOLE, r = FMA(n, ALL(-LOG_2_REST), FMA(n, ALL(-LOG_2), x)), s = r * r;
#if BITS == 32
    reals even = ALL(1 / 720.), odd = ALL(1 / 5040.);
#else
    reals even = STEP(STEP(STEP(ALL(1 / 479001600.), s, 1 / 3628800.), s, 1 / 40320.), s, 1 / 720.);
    reals odd = STEP(STEP(STEP(ALL(1 / 6227020800.), s, 1 / 39916800.), s, 1 / 362880.), s, 1 / 5040.);
#endif
    even = STEP(STEP(even, s, 1 / 24.), s, 1 / 2.), odd = STEP(STEP(odd, s, 1 / 120.), s, 1 / 6.);
    return FMA(FMA(odd, r, even), s, r);
}

/* The same for any x, with 2^n as two factors: the whole would overflow before exp(x) does, and
   cannot be subnormal. */
INLINE reals F(exp_parts)(reals x, reals *first, reals *second) {
    x = WHERE(x < PICK(-104, -746), ALL(PICK(-104, -746)), x);
    x = WHERE(x > PICK(89, 710), ALL(PICK(89, 710)), x);
    reals shifted, small = F(exp_rest)(x, &shifted);
    words half = (words)STEP(shifted - WHOLE, ALL(0.5), WHOLE);
    *first = (reals)((half << FRACTION) + (words)ALL(1));
    *second = (reals)((((words)shifted - half) << FRACTION) + (words)ALL(1));
    return small;
}

SHARED reals F(any_exp)(reals x) {
    reals first, second, small = F(exp_parts)(x, &first, &second);
    return FMA(small, first, first) * second;
}

/* For a hot loop, in which a call would cost as much as this. */
INLINE reals F(inline_exp)(reals x) {
    if (ANY(F(abs)(x) > PICK(87, 708))) return F(any_exp)(x);
    reals shifted, small = F(exp_rest)(x, &shifted);
    reals power = (reals)(((words)shifted << FRACTION) + (words)ALL(1));
    return FMA(small, power, power);
}

SHARED reals F(exp)(reals x) { return F(inline_exp)(x); }

SHARED reals F(expm1)(reals x) {
    reals first, second, small = F(exp_parts)(x, &first, &second), power = first * second;
    reals result = WHERE(x > 40, FMA(small, first, first) * second, FMA(small, power, power - 1));
    return WHERE(x == 0, x, result);
}

/* With x = 2^e (1 + f) and s = f / (2 + f), log(1 + f) is 2 (s + s^3 / 3 + ...), and 2 s is f - s f. */
SHARED reals F(log)(reals x) {
    reals normal = x, scaled = {};
    int is_odd = ANY(~((x >= LEAST) & (x < DG_INF)));
    if (is_odd) normal = WHERE(x < LEAST, x * (real)0x1p60, x), scaled = WHERE(x < LEAST, ALL(60), scaled);
    words root = (words)ALL(0.70710678118654752440), moved = (words)normal + ((words)ALL(1) - root);
    reals e = (reals)((words)((naturals)moved >> FRACTION) + (words)ALL(WHOLE)) - (WHOLE + PICK(127, 1023)) - scaled;
    reals f = (reals)((moved & (((word)1 << FRACTION) - 1)) + root) - 1;
    reals s = f / (2 + f), z = s * s, w = z * z;
#if BITS == 32
    reals odd = ALL(2 / 7.), even = ALL(2 / 9.);
#else
    reals odd = STEP(STEP(STEP(ALL(2 / 19.), w, 2 / 15.), w, 2 / 11.), w, 2 / 7.);
    reals even = STEP(STEP(STEP(ALL(2 / 21.), w, 2 / 17.), w, 2 / 13.), w, 2 / 9.);
#endif
    reals series = FMA(STEP(even, w, 2 / 5.), w, STEP(odd, w, 2 / 3.) * z);
    reals result = FMA(e, ALL(LOG_2), f + FMA(s, series - f, e * LOG_2_REST));
    if (!is_odd) return result;
    result = WHERE(x < DG_INF, result, x);
    return WHERE(x > 0, result, WHERE(x == 0, ALL(-DG_INF), ALL(DG_NAN)));
}

/* The second term gives back what rounding took from 1 + x. */
INLINE reals F(log1p)(reals x) {
    reals u = 1 + x, lost = WHERE((u > 0) & (u < DG_INF), (x - (u - 1)) / u, (reals){});
    return WHERE(u == 1, x, F(log)(u) + lost);
}

#define BY_LANES(result, call) \
    for (int l = 0; l < LANES; l++) result[l] = call

SHARED reals F(pow)(reals x, reals y) {
    reals result = F(exp)(y * F(log)(x));
    if (ANY(~((x > 0) & (x < DG_INF) & (F(abs)(y) < DG_INF)))) {
        reals mended;
        BY_LANES(mended, __builtin_pow(x[l], y[l]));
        return mended;
    }
    return result;
}

/* sin(x + quarters pi / 2), for 0 or 1. The parts of pi are short, so that their multiples are exact. */
SHARED reals F(wave)(reals x, real quarters) {
    if (ANY(~(F(abs)(x) < PICK(4000, 1e6)))) {
        reals mended;
        BY_LANES(mended, quarters ? __builtin_cos(x[l]) : __builtin_sin(x[l]));
        return mended;
    }
    reals shifted = STEP(x, ALL(1 / DG_PI), quarters / 2) + WHOLE, n = shifted - WHOLE - quarters / 2;
    reals r = x - n * PICK(0x1.92p1, 0x1.921fb544p1) - n * PICK(0x1.fb4p-11, 0x1.0b4611a6p-33);
    r = r - n * PICK(0x1.444p-23, 0x1.3198a2e037073p-68) - n * PICK(0x1.68c234c4c6629p-38, 0);
    reals s = r * r, series = ALL(1 / 6227020800.);
#if BITS == 64
    series = STEP(STEP(ALL(1 / 51090942171709440000.), s, -1 / 121645100408832000.), s, 1 / 355687428096000.);
    series = STEP(STEP(series, s, -1 / 1307674368000.), s, 1 / 6227020800.);
#endif
    series = STEP(STEP(STEP(series, s, -1 / 39916800.), s, 1 / 362880.), s, -1 / 5040.);
    series = STEP(STEP(series, s, 1 / 120.), s, -1 / 6.);
    return (reals)((words)(r * STEP(series, s, 1)) ^ ((words)shifted << (BITS - 1)));
}

INLINE reals F(sin)(reals x) { return F(wave)(x, 0); }
INLINE reals F(cos)(reals x) { return F(wave)(x, 1); }

/* The gamma functions move a small x up by SHIFT, to where the asymptotic series is exact to
   rounding. With q = x (x + 3), the product x (x + 1) (x + 2) (x + 3) is q (q + 2); with
   q = x (x + 7), that of eight factors is q (q + 6) (q + 10) (q + 12). */
#define SHIFT PICK(4, 8)

SHARED reals F(lgamma)(reals x) {
    if (ANY(x <= 0)) {
        reals mended;
        BY_LANES(mended, __builtin_lgamma(x[l]));
        return mended;
    }
    words is_small = (words)(x < SHIFT);
    reals z = WHERE(is_small, x + SHIFT, x), u = 1 / z, w = u * u, q = x * (x + (SHIFT - 1));
#if BITS == 32
    reals series = ALL(-1 / 1680.), product = q * (q + 2);
#else
    reals series = STEP(STEP(STEP(ALL(1 / 156.), w, -691 / 360360.), w, 1 / 1188.), w, -1 / 1680.);
    reals product = q * (q + 6) * ((q + 10) * (q + 12));
#endif
    series = STEP(STEP(STEP(series, w, 1 / 1260.), w, -1 / 360.), w, 1 / 12.);
    reals result = FMA(z - (real)0.5, F(log)(z) - 1, STEP(u, series, 0.41893853320467274178));
    if (!F(any)(is_small)) return result;
    return WHERE((x == 1) | (x == 2), (reals){}, result - F(log)(WHERE(is_small, product, ALL(1))));
}

SHARED reals F(digamma)(reals x) {
    if (ANY(x <= 0)) {
        reals mended;
        BY_LANES(mended, dg_digamma(x[l]));
        return mended;
    }
    words is_small = (words)(x < SHIFT);
    reals z = WHERE(is_small, x + SHIFT, x), u = 1 / z, w = u * u, q = x * (x + (SHIFT - 1));
#if BITS == 32
    reals series = ALL(-1 / 240.), steps = (2 * q + 2) / (q * (q + 2));
#else
    reals series = STEP(STEP(ALL(-3617 / 8160.), w, 1 / 12.), w, -691 / 32760.);
    series = STEP(STEP(series, w, 1 / 132.), w, -1 / 240.);
    reals low = q * (q + 6), high = (q + 10) * (q + 12);
    reals steps = ((2 * q + 6) * high + (2 * q + 22) * low) / (low * high);
#endif
    series = STEP(STEP(STEP(series, w, 1 / 252.), w, -1 / 120.), w, 1 / 12.);
    steps = WHERE(is_small, (2 * x + (SHIFT - 1)) * steps, (reals){});
    return F(log)(z) - FMA(w, series, u / 2) - steps;
}

#undef X86
#undef FMA

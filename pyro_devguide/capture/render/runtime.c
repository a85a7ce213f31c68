/* Runs a table of kernels. Each entry is a function, followed by its operands. No header is
   included: reading one would take longer than compiling a small step. Nothing here is static
   data that changes, so any number of threads can run tables of their own. */

typedef long long i64;
typedef int i32;
typedef short i16;
typedef signed char i8;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned char u8;
typedef float f32;
typedef double f64;

/* A vector type, and the same at any address. */
#define DG_VECTOR(type, lanes)                                                      \
    typedef type type##x##lanes __attribute__((vector_size(lanes * sizeof(type)))); \
    typedef type type##x##lanes##u                                                  \
        __attribute__((vector_size(lanes * sizeof(type)), aligned(sizeof(type)), may_alias));
#define DG_VECTORS(type) DG_VECTOR(type, 2) DG_VECTOR(type, 4) DG_VECTOR(type, 8)
DG_VECTORS(f32) DG_VECTORS(f64) DG_VECTORS(i32) DG_VECTORS(i64) DG_VECTORS(u32) DG_VECTORS(u64)

/* Recent clangs have dropped x86 builtins for which they have portable ones. */
#ifdef __has_builtin
#define DG_HAS(name) __has_builtin(name)
#else
#define DG_HAS(name) 0
#endif

#define DG_INF __builtin_inff()
#define DG_NAN __builtin_nanf("")
#define DG_PI 3.14159265358979323846
#define DG_WHERE(type, bits, flags, a, b) ((type)(((bits)(a) & (flags)) | ((bits)(b) & ~(flags))))

/* A vector that starts n places before the middle has its first n lanes off. */
static const i32 dg_live32[16] = {[8 ... 15] = -1};
static const i64 dg_live64[16] = {[8 ... 15] = -1};

/* An input or output that has a row for each run of dg_repeat. */
struct column {
    char *fixed;
    i64 bytes;
};

/* One caller's table, and what its runs need to know. */
struct frame {
    void **entry;
    /* torch's own OpenMP runtime, if it has one, so that its threads and ours are the same. */
    void (*parallel)(void (*work)(void *), void *job, unsigned threads, unsigned flags);
    i64 threads;
    const struct column *columns, *outputs, *end;
    /* The data on which results that are kept depend, each followed by its copy. */
    const struct column *data, *data_end;
    i64 is_stale;
};

/* A kernel returns the next entry, or null if it has met an index that is out of range. */
#define DG_KERNEL(name) void **name(void **a, const struct frame *frame)
typedef DG_KERNEL(kernel);

/* For a kernel with little work, which gcc then builds in half the time. Older versions would
   forget the options of the command line. */
#if defined(__clang__) || __GNUC__ < 12
#define DG_LIGHT
#else
#define DG_LIGHT __attribute__((optimize("Og", "expensive-optimizations")))
#endif

/* Returns whether the run came to the null that ends it. */
int dg_run(void **entry, const struct frame *frame) {
    while (entry && *entry) entry = ((kernel *)*entry)(entry + 1, frame);
    return entry != 0;
}

/* The same, unless the data have changed. */
int dg_run_if_current(void **entry, struct frame *frame) {
    for (const struct column *c = frame->data; c < frame->data_end; c += 2)
        frame->is_stale |= __builtin_memcmp(c[0].fixed, c[1].fixed, c->bytes) != 0;
    return !frame->is_stale && dg_run(entry, frame);
}

/* Takes runs until `end`, or until one fails. Returns the number of the first run not taken. */
__attribute__((noinline)) i64 dg_repeat(const struct frame *frame, char **rows, i64 run, i64 end) {
    for (; run < end; run++) {
        const struct column *c = frame->columns;
        char **row = rows;
        for (; c < frame->outputs; c++) __builtin_memcpy(c->fixed, *row++ + run * c->bytes, c->bytes);
        if (!dg_run(frame->entry, frame)) break;
        for (; c < frame->end; c++) __builtin_memcpy(*row++ + run * c->bytes, c->fixed, c->bytes);
    }
    return run;
}

/* Another compiled function, at each of some points. */
static inline int dg_call(void *results, void *points, void *callee, i64 count) {
    return dg_repeat(callee, (char *[]){points, results}, 0, count) == count;
}

struct job {
    void (*run)(void **a, i64 chunk);
    void **a;
    i64 chunks, next;
};

static inline void dg_work(void *shared) {
    struct job *job = shared;
    for (i64 chunk; (chunk = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->chunks;)
        job->run(job->a, chunk);
}

static inline void dg_spread(void (*run)(void **, i64), void **a, i64 chunks,
                             const struct frame *frame) {
    struct job job = {run, a, chunks, 0};
    /* A smaller team would make the runtime end its spare threads, and start them again later. */
    if (frame->parallel && frame->threads > 1)
        frame->parallel(dg_work, &job, frame->threads, 0);
    else
        dg_work(&job);
}

/* The two functions of single numbers that the C library lacks. A negative x is reflected to
   y = 1 - x, and y is moved up to where the asymptotic series is exact to rounding. */
static __attribute__((noinline)) f64 dg_digamma(f64 x) {
    f64 z = x < 0 ? 1 - x : x, steps = 0;
    for (; z < 8; z++) steps += 1 / z;
    f64 u = 1 / z, w = u * u, series = 1 / 132. - w * (691 / 32760. - w * (1 / 12.));
    series = 1 / 12. - w * (1 / 120. - w * (1 / 252. - w * (1 / 240. - w * series)));
    f64 result = __builtin_log(z) - u / 2 - w * series - steps;
    if (!(x < 0)) return result;
    f64 turn = x - __builtin_rint(x), cosine = __builtin_sin(DG_PI * (0.5 - __builtin_fabs(turn)));
    return turn == 0 ? DG_NAN : result - DG_PI * cosine / __builtin_sin(DG_PI * turn);
}

static __attribute__((noinline)) f64 dg_trigamma(f64 x) {
    f64 z = x < 0 ? 1 - x : x, steps = 0, sine = __builtin_sin(DG_PI * (x - __builtin_rint(x)));
    for (; z < 10; z++) steps += 1 / (z * z);
    f64 w = 1 / (z * z), series = 5 / 66. - w * (691 / 2730. - w * (7 / 6.));
    series = 1 / 6. - w * (1 / 30. - w * (1 / 42. - w * (1 / 30. - w * series)));
    f64 result = steps + w / 2 + (1 + w * series) / z;
    return x < 0 ? DG_PI * DG_PI / (sine * sine) - result : result;
}

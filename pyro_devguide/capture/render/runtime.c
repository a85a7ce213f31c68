/* Runs a table of kernels. Each entry is a function, followed by the addresses of its operands.
   No header is included: reading one would take longer than compiling a small step. */

typedef long long int64;
typedef signed char int8;
typedef unsigned char byte;

/* torch's own OpenMP runtime, if it has one, so that its threads and ours are the same. */
struct pool {
    void (*parallel)(void (*work)(void *), void *job, unsigned threads, unsigned flags);
    int64 threads;
};

/* A kernel returns the next entry, or null if it has met an index that is out of range. */
#define DG_KERNEL(name) void **name(void **a, const struct pool *pool)
typedef DG_KERNEL(kernel);

#define DG_FLAT __attribute__((flatten)) /* Inlines all calls, so that constants reach them. */
#define DG_VECTORISED DG_FLAT            /* A loop that calls our functions is not vectorised. */
#define DG_INF __builtin_inff()
#define DG_NAN __builtin_nanf("")
#define DG_MAX(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b)) /* These pass a NaN on. */
#define DG_MIN(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

struct job {
    void (*run)(void **a, int64 chunk);
    void **a;
    int64 chunks, next;
};

static inline void dg_work(void *shared) {
    struct job *job = shared;
    for (int64 chunk; (chunk = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->chunks;)
        job->run(job->a, chunk);
}

static inline void dg_spread(void (*run)(void **, int64), void **a, int64 chunks,
                             const struct pool *pool) {
    struct job job = {run, a, chunks, 0};
    /* A smaller team would make the runtime end its spare threads, and start them again later. */
    if (pool->parallel && pool->threads > 1)
        pool->parallel(dg_work, &job, pool->threads, 0);
    else
        dg_work(&job);
}

/* Returns whether the run came to the null that ends it. */
int dg_run(void **entry, const struct pool *pool) {
    while (entry && *entry) entry = ((kernel *)*entry)(entry + 1, pool);
    return entry != 0;
}

/* An input or output that has a row for each run. */
struct column {
    char *fixed, *rows;
    int64 bytes;
};

/* Takes runs until `end`, or until one fails. Returns the number of the first run not taken. */
int64 dg_repeat(void **entry, const struct pool *pool, const struct column *columns, int64 inputs,
                int64 all, int64 run, int64 end) {
    for (; run < end; run++) {
        const struct column *c = columns;
        for (; c < columns + inputs; c++) __builtin_memcpy(c->fixed, c->rows + run * c->bytes, c->bytes);
        if (!dg_run(entry, pool)) break;
        for (; c < columns + all; c++) __builtin_memcpy(c->rows + run * c->bytes, c->fixed, c->bytes);
    }
    return run;
}

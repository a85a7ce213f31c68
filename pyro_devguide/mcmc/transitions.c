/* Transitions of NUTS (Hoffman and Gelman, 2014; Betancourt, 2017) and of plain HMC, for any
   density. Momenta are whitened, so the metric enters only where they meet the position. Vectors
   are padded with zeros to whole quads. */

typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef f64 quad __attribute__((vector_size(32), aligned(8), may_alias));

#define ONCE static __attribute__((noinline))
#define EACH_QUAD for (i64 i = 0, n = job->quads; i < n; i++)
#define DEEPEST 30
#define IMPOSSIBLE (-__builtin_inf())

/* `run` reads `point`, and writes the log density and then its gradient to `results`. */
struct density {
    int (*run)(void *entry, void *frame);
    void *entry, *frame, *point, *results;
};

/* The same fields as `_Job` in native.py. */
struct job {
    void (*parallel)(void (*work)(void *), void *job, unsigned threads, unsigned flags);
    const struct density *densities;
    const quad *scale, *basis;
    const f64 *excess, *step_sizes, *starts;
    quad *memory;
    f64 *rows;
    i64 threads, chains, size, quads, rank, room, point_bytes, result_bytes;
    i64 seed, first, count, least_steps, most_steps, is_jittered, next;
    f64 duration, divergence;
};

/* A row has these, and then the draw, its gradient and the point at which the trajectory ended. */
enum { LP, ENERGY, ACCEPTANCE, DIVERGING, LEFT_SUPPORT, STEP_SIZE, STEPS, FIGURES };

/* The four vectors adjoin, in this order. */
struct phase {
    quad *position, *gradient, *momentum, *force;
    f64 log_density, energy;
};

/* A stretch of a trajectory: the position and gradient drawn from it, and its momenta. */
struct tree {
    quad *draw, *sum, *first, *last;
    f64 log_weight, log_density, energy;
};

struct chain {
    const struct job *job;
    const struct density *density;
    u64 random;
    quad *scratch;
    f64 first_energy, *row;
};

/* SplitMix64. Each transition has a stream of its own, so blocks and threads change no draw. */
ONCE u64 mixed(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

ONCE f64 uniform(struct chain *chain) {
    return ((mixed(chain->random += 0x9e3779b97f4a7c15) >> 12) + 0.5) * 0x1p-52;
}

static inline f64 total(quad x) { return (x[0] + x[1]) + (x[2] + x[3]); }

ONCE void copy(const struct job *job, void *to, const void *from, i64 vectors) {
    __builtin_memcpy(to, from, vectors * job->quads * sizeof(quad));
}

/* The metric's low-rank part, in place. Its directions are orthonormal, and come in fours. */
ONCE void stretch(const struct job *job, quad *v) {
    for (i64 k = 0; k < job->rank; k += 4) {
        const quad *a = job->basis + k * job->quads, *b = a + job->quads;
        const quad *c = b + job->quads, *d = c + job->quads;
        quad sa = {}, sb = {}, sc = {}, sd = {};
        EACH_QUAD sa += a[i] * v[i], sb += b[i] * v[i], sc += c[i] * v[i], sd += d[i] * v[i];
        const f64 *e = job->excess + k;
        f64 ta = e[0] * total(sa), tb = e[1] * total(sb);
        f64 tc = e[2] * total(sc), td = e[3] * total(sd);
        EACH_QUAD v[i] += (ta * a[i] + tb * b[i]) + (tc * c[i] + td * d[i]);
    }
}

ONCE void evaluate(struct chain *chain, struct phase *at) {
    const struct job *job = chain->job;
    const struct density *density = chain->density;
    f64 *position = (f64 *)at->position, *gradient = (f64 *)at->gradient;
    f32 *narrow = density->point;
    if (job->point_bytes == 8) __builtin_memcpy(density->point, position, 8 * job->size);
    else for (i64 i = 0; i < job->size; i++) narrow[i] = position[i];
    if (!density->run(density->entry, density->frame)) {
        at->log_density = IMPOSSIBLE;
    } else if (job->result_bytes == 8) {
        at->log_density = *(f64 *)density->results;
        __builtin_memcpy(gradient, (f64 *)density->results + 1, 8 * job->size);
    } else {
        narrow = density->results, at->log_density = *narrow++;
        for (i64 i = 0; i < job->size; i++) gradient[i] = narrow[i];
    }
}

/* Finds the force, adds `time` of it to the momentum, and finds the energy. */
ONCE void kick(const struct job *job, struct phase *at, f64 time) {
    quad *force = at->force, *momentum = at->momentum, squares = {};
    EACH_QUAD force[i] = job->scale[i] * at->gradient[i];
    stretch(job, force);
    EACH_QUAD momentum[i] += time * force[i], squares += momentum[i] * momentum[i];
    at->energy = total(squares) / 2 - at->log_density;
}

/* Returns whether the trajectory may go on. If not, the row says why. */
ONCE int leapfrog(struct chain *chain, struct phase *at, f64 step) {
    const struct job *job = chain->job;
    quad *velocity = chain->scratch, *momentum = at->momentum, *position = at->position;
    EACH_QUAD velocity[i] = momentum[i] += step / 2 * at->force[i];
    stretch(job, velocity);
    EACH_QUAD position[i] += step * job->scale[i] * velocity[i];
    evaluate(chain, at);
    chain->row[STEPS]++;
    if (!(at->log_density > IMPOSSIBLE)) {
        chain->row[LEFT_SUPPORT] = 1;
    } else {
        kick(job, at, step / 2);
        if (at->energy > IMPOSSIBLE && at->energy - chain->first_energy < job->divergence) return 1;
        chain->row[DIVERGING] = 1;
    }
    __builtin_memcpy(chain->row + FIGURES + 2 * job->size, position, 8 * job->size);
    return 0;
}

ONCE f64 chance(const struct chain *chain, const struct phase *at) {
    return at->energy > chain->first_energy ? __builtin_exp(chain->first_energy - at->energy) : 1;
}

ONCE void plant(const struct chain *chain, struct tree *leaf, const struct phase *at) {
    const struct job *job = chain->job;
    copy(job, leaf->draw, at->position, 2);
    EACH_QUAD leaf->sum[i] = leaf->first[i] = leaf->last[i] = at->momentum[i];
    leaf->log_weight = chain->first_energy - at->energy;
    leaf->log_density = at->log_density, leaf->energy = at->energy;
}

/* Whether the momenta at two ends both point along a + b. */
ONCE int spreads(const struct job *job, const quad *a, const quad *b, const quad *one,
                 const quad *other) {
    quad first = {}, second = {};
    EACH_QUAD first += (a[i] + b[i]) * one[i], second += (a[i] + b[i]) * other[i];
    return total(first) > 0 && total(second) > 0;
}

/* Joins two trees of a `length`, and returns whether they have made no U-turn. Two of the tests
   straddle the joint, where a turn could hide. The whole trajectory favours its new half. */
ONCE int join(struct chain *chain, struct tree *old, const struct tree *new, i64 length,
              int is_whole) {
    const struct job *job = chain->job;
    f64 odds = __builtin_exp(new->log_weight - old->log_weight);
    if (uniform(chain) < (is_whole ? odds : 1 - 1 / (1 + odds))) {
        copy(job, old->draw, new->draw, 2);
        old->log_density = new->log_density, old->energy = new->energy;
    }
    old->log_weight = odds > 1 ? new->log_weight + __builtin_log1p(1 / odds)
                               : old->log_weight + __builtin_log1p(odds);
    int goes_on = 2 * length <= job->least_steps ||
                  (spreads(job, old->sum, new->sum, old->first, new->last) &&
                   spreads(job, old->sum, new->first, old->first, new->first) &&
                   spreads(job, new->sum, old->last, old->last, new->last));
    EACH_QUAD old->sum[i] += new->sum[i], old->last[i] = new->last[i];
    return goes_on;
}

/* Doubles the first of `trees`. The others are a stack, whose trees join as the digits of a binary
   counter carry. The row gets the sum of the steps' chances. */
ONCE void nuts(struct chain *chain, struct phase *ends, struct tree *trees, f64 step) {
    copy(chain->job, ends[1].position, ends[0].position, 4);
    for (i64 length = 1, facing = 1; 2 * length - 1 <= chain->job->most_steps; length *= 2) {
        i64 way = uniform(chain) < 0.5, top = 0;
        if (way != facing) {
            quad *last = trees->last;
            trees->last = trees->first, trees->first = last, facing = way;
        }
        for (i64 leaves = 1; leaves <= length; leaves++) {
            if (!leapfrog(chain, ends + way, way ? step : -step)) return;
            chain->row[ACCEPTANCE] += chance(chain, ends + way);
            plant(chain, trees + ++top, ends + way);
            for (i64 half = 1; leaves % (2 * half) == 0; half *= 2, top--)
                if (!join(chain, trees + top - 1, trees + top, half, 0)) return;
        }
        if (!join(chain, trees, trees + 1, length, 1)) return;
    }
}

/* The row gets the chance of the last point that had a density. */
ONCE void hmc(struct chain *chain, struct phase *at, struct tree *result, f64 step) {
    const struct job *job = chain->job;
    f64 share = job->is_jittered ? 0.25 + 0.75 * uniform(chain) : 1;
    f64 wanted = job->duration * share / step + (job->is_jittered ? 1 : 1e-9);
    i64 steps = wanted < 1 ? 1 : wanted < job->most_steps ? wanted : job->most_steps;
    while (steps--) {
        if (!leapfrog(chain, at, step)) {
            chain->row[ACCEPTANCE] *= chain->row[LEFT_SUPPORT];
            return;
        }
        chain->row[ACCEPTANCE] = chance(chain, at);
    }
    if (uniform(chain) < chain->row[ACCEPTANCE]) plant(chain, result, at);
}

/* A chain's memory starts as zeros, and has room for 9 vectors and 5 more for each tree. */
ONCE void run_chain(const struct job *job, i64 index) {
    i64 n = job->quads, size = job->size, width = FIGURES + 3 * size;
    quad *v = job->memory + index * job->room * n;
    struct chain chain = {job, job->densities + index, 0, v + 8 * n};
    struct phase ends[2] = {{v, v + n, v + 2 * n, v + 3 * n},
                            {v + 4 * n, v + 5 * n, v + 6 * n, v + 7 * n}};
    struct tree trees[DEEPEST + 2], *tree = trees;
    for (quad *room = v + 9 * n; room < v + job->room * n; room += 5 * n)
        *tree++ = (struct tree){room, room + 2 * n, room + 3 * n, room + 4 * n};
    __builtin_memcpy(v, job->starts + index * size, 8 * size);
    evaluate(&chain, ends);
    for (i64 t = 0; t < job->count; t++) {
        f64 *row = chain.row = job->rows + (index * job->count + t) * width;
        f64 *momentum = (f64 *)ends->momentum;
        chain.random = mixed(mixed(job->seed + index) + job->first + t);
        __builtin_memset(momentum, 0, n * sizeof(quad));
        for (i64 i = 0; i < size; i++) {
            f64 radius = __builtin_sqrt(-2 * __builtin_log(uniform(&chain)));
            momentum[i] = radius * __builtin_cos(6.283185307179586 * uniform(&chain));
        }
        kick(job, ends, 0);
        chain.first_energy = ends->energy;
        plant(&chain, trees, ends);
        row[STEP_SIZE] = job->step_sizes[index];
        if (job->duration) {
            hmc(&chain, ends, trees, row[STEP_SIZE]);
        } else {
            nuts(&chain, ends, trees, row[STEP_SIZE]);
            f64 counted = row[STEPS] - row[LEFT_SUPPORT]; /* No step size keeps clear of a bound. */
            row[ACCEPTANCE] /= counted > 1 ? counted : 1;
        }
        copy(job, ends->position, trees->draw, 2);
        /* A block then ends where the next begins. */
        for (f64 *x = (f64 *)v; job->point_bytes == 4 && x < (f64 *)v + size; x++) *x = (f32)*x;
        row[LP] = ends->log_density = trees->log_density, row[ENERGY] = trees->energy;
        __builtin_memcpy(row + FIGURES, ends->position, 8 * size);
        __builtin_memcpy(row + FIGURES + size, ends->gradient, 8 * size);
    }
}

static void work(void *shared) {
    struct job *job = shared;
    for (i64 index; (index = __atomic_fetch_add(&job->next, 1, __ATOMIC_ACQ_REL)) < job->chains;)
        run_chain(job, index);
}

/* Takes `count` transitions of each chain. The rows start as zeros. */
void dg_transitions(struct job *job) {
    /* The counter orders the threads' memory too, since a sanitiser cannot see OpenMP do so. */
    __atomic_store_n(&job->next, 0, __ATOMIC_RELEASE);
    if (job->parallel && job->threads > 1) job->parallel(work, job, job->threads, 0);
    else work(job);
    __atomic_load_n(&job->next, __ATOMIC_ACQUIRE);
}

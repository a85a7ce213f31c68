/* Checks that objects and tensors are as they were. It is called with the GIL held, and is handed
   the functions of CPython and torch that it needs, so that it builds with no header. */

typedef long long i64;

struct functions {
    void *(*dict_item)(void *dict, void *key);
    i64 (*length)(void *object);
    void *(*call)(void *function, ...);
    int (*compare)(void *first, void *second, int how);
    void (*release)(void *object);
    int (*memory)(void **handle, void **memory); /* A handle points to a TensorImpl's address. */
    _Bool (*requires_grad)(void *tensor);
};

enum kind { ITEM, LENGTH, SAME, EQUAL, MEMORY, TRAINABLE };
enum { PYTHON_EQ = 2 };

struct check {
    i64 kind;
    void *read, *holder, *key, *expected;
};

static int holds(const struct functions *f, struct check *c) {
    void *found;
    switch (c->kind) {
    case ITEM: return f->dict_item(c->holder, c->key) == c->expected;
    case LENGTH: return f->length(c->holder) == (i64)c->expected;
    case MEMORY: return !f->memory(&c->holder, &found) && found == c->expected;
    case TRAINABLE: return f->requires_grad(c->holder) == (c->expected != 0);
    }
    found = f->call(c->read, c->holder, c->key, (void *)0); /* A null key ends the arguments. */
    int held = found == c->expected ||
               (found && c->kind == EQUAL && f->compare(found, c->expected, PYTHON_EQ) == 1);
    f->release(found);
    return held;
}

/* An error that a check raises, such as Ctrl-C's, stays set, and ctypes passes it on. */
_Bool dg_unchanged(const struct functions *f, struct check *checks, i64 count) {
    for (i64 i = 0; i < count; i++)
        if (!holds(f, checks + i)) return 0;
    return 1;
}

"""Generated calls of every operator that the native back end lowers, beside torch's own results."""

import math
import random

import torch
from torch.nn import functional

from pyro_devguide.capture.runtime.executable import Executable
from pyro_devguide.capture.runtime.flat_graph import FlatGraph
from pyro_devguide.capture.runtime.workspace import Workspace

aten = torch.ops.aten
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, -2.0, 0.5, 1e-20, 60.0, -120.0]
SIZES = [1, 2, 3, 4, 5, 8, 9, 17, 35]


class Source:
    """Hands a case its operands: tensors of seeded shapes, in any of several layouts.

    A first pass makes their memory, and later passes over the same seed find it again.
    """

    def __init__(self, seed, dtype, special=False, empty=False, memory=None):
        self.random, self.dtype = random.Random(seed), dtype
        self.special, self.empty = special, empty
        self.given, self.fills, self.leaves = memory and iter(memory), [], []

    def choice(self, *options):
        return self.random.choice(options)

    def size(self):
        return self.choice(*SIZES)

    def shape(self, least=0):
        shape = [self.size() for _ in range(self.random.randint(least, 3))]
        if self.empty and shape:
            shape[self.random.randrange(len(shape))] = 0
        return shape

    def dim(self, x):
        return self.random.randrange(-x.dim(), x.dim()) if x.dim() else 0

    def dims(self, x):
        return self.random.sample(range(x.dim()), self.random.randint(1, x.dim()))

    def broadcast(self, x):
        """A shape that broadcasts to that of ``x``."""
        return [self.choice(n, n, 1) for n in x.shape[self.random.randint(0, x.dim()) :]]

    def real(self, shape=None, least=0, tame=False):
        special = self.special and not tame

        def fill(size):
            values = 2 * torch.randn(size, dtype=self.dtype)
            odd = torch.tensor(SPECIAL, dtype=self.dtype)[torch.randint(len(SPECIAL), (size,))]
            return torch.where(torch.rand(size) < 0.1 * special, odd, values)

        return self._laid_out(self.shape(least) if shape is None else shape, fill)

    def whole(self, shape=None, low=-9, high=9, dtype=None):
        dtype = dtype or self.choice(torch.int64, torch.int32)
        shape = self.shape() if shape is None else shape
        return self._laid_out(
            shape, lambda size: torch.randint(low, max(high, 1), (size,), dtype=dtype)
        )

    def index(self, shape, size, wraps=False):
        return self.whole(shape, -size * wraps, size, torch.int64)

    def flags(self, shape=None):
        return self.whole(shape, 0, 2, torch.bool)

    def _laid_out(self, shape, fill):
        order = self.random.sample(range(len(shape)), len(shape))
        layout = self.choice("plain", "plain", "permuted", "gaps", "expanded")
        strides, step = [0] * len(shape), 1
        for d in order if layout == "permuted" else reversed(range(len(shape))):
            if not (layout == "expanded" and d == order[0]):
                strides[d] = step = step * (2 if layout == "gaps" and d == order[0] else 1)
                step *= max(shape[d], 1)
        self.fills.append(lambda: fill(step + 1))
        memory = (next(self.given) if self.given else fill(step + 1)).detach()
        if memory.is_floating_point():
            self.leaves.append(memory.requires_grad_())
        return memory[1:].as_strided(shape, strides)


def unary(function):
    return lambda s: function(s.real())


def binary(function, make=Source.real):
    def case(s):
        x = make(s)
        return function(*s.choice(lambda *p: p, lambda a, b: (b, a))(x, make(s, s.broadcast(x))))

    return case


def along(function, least=0):
    def case(s):
        x = s.real(least=least)
        return function(s, x, s.dim(x))

    return case


def over(function):
    def case(s):
        x = s.real(least=1)
        return function(x, s.dims(x), keepdim=s.choice(False, True))

    return case


def ternary(function):
    def case(s):
        x = s.real()
        return function(s, x, s.real(s.broadcast(x)), s.real(s.broadcast(x)))

    return case


def product(function, *shapes):
    def case(s):
        sizes = dict(
            zip(
                "bikj",
                [s.choice(1, 3), *(s.choice(*SIZES, 0 if s.empty else 70) for _ in "ikj")],
                strict=True,
            )
        )
        return function(*(s.real([sizes[d] for d in shape]) for shape in shapes))

    return case


def square(s):
    size = s.choice(1, 2, 3, 7)
    return s.real([*s.choice([], [3]), size, size], tame=True)


def solve(s):
    a, left = square(s), s.choice(False, True)
    shape = [a.size(-1), s.size()][:: 1 if left else -1]
    a, b = (
        a / 4 + 4 * torch.eye(a.size(-1)),
        s.real([*s.choice([], [3], [2, 1]), *shape], tame=True),
    )
    options = {name: s.choice(False, True) for name in ("upper", "unitriangular")}
    return torch.linalg.solve_triangular(a, b, left=left, **options)


def cholesky(s):
    a = square(s)
    return torch.linalg.cholesky_ex(
        a @ a.mT + 9 * torch.eye(a.size(-1)), upper=s.choice(False, True)
    )


def gather(s, x, dim):
    shape = [s.choice(n, min(n, 2)) for n in x.shape]
    shape[dim] = s.size() * bool(x.size(dim))
    return x.gather(dim, s.index(shape, x.size(dim)))


def scatter(s, x, dim):
    shape = list(x.shape)
    shape[dim] = min(shape[dim], 1)  # With repeats, which write wins is not defined.
    index = s.index(shape, x.size(dim))
    return x.scatter(dim, index, s.real(shape)), x.scatter(dim, index, 2.5)


def indices(s, x):
    shape = s.choice([1], [5], [2, 3])
    key = [
        s.choice(slice(None), s.index(s.choice(shape, shape[-1:]), n, True)) if n else slice(None)
        for n in x.shape
    ]
    return tuple(key)


def assigned(s):
    x = s.real(least=1)
    y = x.clone()
    y[indices(s, x)] = s.real([]).detach()
    return y


def patched(s):
    x = s.real([6, s.size()])
    y = x * 2
    y[1], y[3:5] = x[0], x[2]
    return y.sin()


def padded(s):
    x = s.real([s.size() + 2, s.size() + 2])
    return functional.pad(x, [s.choice(-1, 0, 2) for _ in range(s.choice(2, 4))], value=1.5)


def cross_entropy(s):
    x = s.real()
    reduction = s.choice("none", "mean", "sum")
    y = s.flags(x.shape).to(x.dtype)
    return functional.binary_cross_entropy_with_logits(x, y, reduction=reduction)


def away_from_poles(function):
    """Near a pole, torch's own reflection loses its digits."""
    return lambda s: function((8 * s.real()).round() / 8)


UNARY = (
    "neg sqrt rsqrt reciprocal exp expm1 log log1p floor ceil trunc round abs sign sgn sin cos tan"
)
UNARY += " asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid relu logit isnan isinf"
BINARY = "add sub rsub mul div maximum minimum clamp_min clamp_max atan2 xlogy logaddexp"
TESTS = "eq ne lt le gt ge"
WHOLE = f"add mul sub bitwise_and bitwise_or bitwise_xor maximum div {TESTS}"
FLAGS = "add mul logical_and logical_or logical_xor bitwise_and bitwise_or eq"
CASES = {
    **{name: unary(getattr(torch, name)) for name in UNARY.split()},
    **{name: binary(getattr(torch, name)) for name in f"{BINARY} {TESTS}".split()},
    **{f"whole {name}": binary(getattr(torch, name), Source.whole) for name in WHOLE.split()},
    **{f"flags {name}": binary(getattr(torch, name), Source.flags) for name in FLAGS.split()},
    **{name: unary(getattr(functional, name)) for name in ("logsigmoid", "silu", "leaky_relu")},
    **{
        name: over(getattr(torch, name))
        for name in ("sum", "mean", "amax", "amin", "logsumexp", "var", "std")
    },
    **{
        f"whole tensor {name}": unary(getattr(torch, name))
        for name in ("sum", "mean", "max", "min")
    },
    "lgamma": away_from_poles(torch.lgamma),
    "digamma": lambda s: (
        away_from_poles(torch.digamma)(s).detach(),
        (s.real(tame=True).abs() + 0.1).digamma(),
    ),
    "softplus": lambda s: functional.softplus(s.real(), s.choice(1, 2.5), s.choice(20, 3)),
    "xlog1py": binary(torch.special.xlog1py),
    "pow": lambda s: s.real() ** s.choice(-2, -1, 0, 1, 2, 3, 1.7, 4),
    "root": lambda s: s.real().abs() ** s.choice(0.5, -0.5),
    "pow of tensors": binary(lambda a, b: (a.abs() ** b.clamp(-3, 3), 1.5**b)),
    "remainder": lambda s: [s.real().detach() % n for n in (1, 0.75, -2)],
    "fmod": lambda s: s.real().fmod(1.5),
    "scaled sums": binary(lambda a, b: (a.add(b, alpha=2), a.sub(b, alpha=0.3), 2 - a)),
    "where": ternary(lambda s, x, y, z: torch.where(s.flags(s.broadcast(x)), x, y)),
    "masked_fill": ternary(lambda s, x, y, z: x.masked_fill(y > 0, s.choice(-math.inf, 2))),
    "clamp": ternary(lambda s, x, y, z: (x.clamp(y, z), x.clamp(-1, 1), x.clamp(max=0.5))),
    "lerp": ternary(lambda s, x, y, z: (x.lerp(y, s.choice(0.1, 0.9)), x.lerp(y, z))),
    "addcmul": ternary(lambda s, x, y, z: (x.addcmul(y, z, value=2), x.addcdiv(y, z))),
    "whole signs": lambda s: [
        f(s.whole()) for f in (torch.abs, torch.neg, torch.sign, torch.bitwise_not)
    ],
    "whole division": lambda s: (s.whole() % 4, s.whole() // 3),
    "negation": lambda s: (~s.flags(), s.flags().logical_not(), s.real().logical_not()),
    "promotion": lambda s: (
        s.whole([4]) * s.real([]),
        s.whole([4]) < 2.5,
        s.flags([4]) * s.real([4]),
    ),
    "conversion": lambda s: (
        s.real(tame=True).long(),
        s.whole().double(),
        s.real().bool(),
        s.real().float(),
    ),
    "whole totals": lambda s: (s.whole().sum(), s.flags().sum(), s.whole([3, 20]).amax(1)),
    "all and any": over(
        lambda x, dims, keepdim: [
            *(f(x > 1, d, keepdim) for f in (torch.all, torch.any) for d in (dims, dims[0])),
            (x > -4).all(),
            (x > 4).any(),
            (x > -2).min(dims[0], keepdim)[0],
        ]
    ),
    "prod": along(lambda s, x, dim: ((x.detach() / 2).prod(dim), x.detach().tanh().prod())),
    "norm": over(
        lambda x, dims, keepdim: [torch.linalg.vector_norm(x, p, dims, keepdim) for p in (1, 2)]
    ),
    "max with index": along(lambda s, x, dim: (*x.max(dim, s.choice(False, True)), *x.min(dim)), 1),
    "argmax": along(lambda s, x, dim: (x.argmax(dim), x.argmin(dim, True)), 1),
    "softmax": along(lambda s, x, dim: (x.softmax(dim), x.log_softmax(dim))),
    "cumsum": along(lambda s, x, dim: x.cumsum(dim)),
    "cumprod": along(lambda s, x, dim: (x.detach() / 2).cumprod(dim)),
    "cross entropy": cross_entropy,
    "dot": product(torch.dot, "k", "k"),
    "mv": product(torch.mv, "ik", "k"),
    "mm": product(torch.mm, "ik", "kj"),
    "bmm": product(torch.bmm, "bik", "bkj"),
    "addmv": product(torch.addmv, "i", "ik", "k"),
    "addmm": product(torch.addmm, "j", "ik", "kj"),
    "baddbmm": product(torch.baddbmm, "ij", "bik", "bkj"),
    "solve": solve,
    "cholesky": cholesky,
    "failed cholesky": lambda s: torch.linalg.cholesky_ex(square(s).detach()).info,
    "reshape": lambda s: (s.real().exp().reshape(-1) + 1, s.real(least=2).sin().mT.reshape(-1) * 2),
    "flip": over(lambda x, dims, keepdim: x.flip(dims)),
    "cat": along(lambda s, x, dim: torch.cat([x, x.narrow(dim, 0, 0), s.real(x.shape)], dim), 1),
    "stack": along(lambda s, x, dim: torch.stack([x, s.real(x.shape), x * 2], dim)),
    "select": lambda s: s.real([3, 4, s.size()]).select(s.choice(0, 1), s.choice(0, -1, 2)) * 2,
    "slice": lambda s: (
        s.real(least=1)[..., s.choice(None, 1, -3) : s.choice(None, -1) : s.choice(1, 2)] * 2
    ),
    "diagonal": lambda s: s.real([4, s.size(), 3]).diagonal(s.choice(-1, 0, 1), 2, 0) * 2,
    "diag_embed": lambda s: s.real(least=1).diag_embed(
        s.choice(-1, 0), *s.choice((-2, -1), (1, 0))
    ),
    "triangle": lambda s: (s.real(least=2).tril(s.choice(-1, 0, 2)), s.real(least=2).triu(1)),
    "pad": padded,
    "patched": patched,
    "gather": along(gather, 1),
    "scatter": along(scatter, 1),
    "index_select": along(
        lambda s, x, dim: x.index_select(dim, s.index([7 * bool(x.size(dim))], x.size(dim))), 1
    ),
    "index": along(lambda s, x, dim: x[indices(s, x)], 1),
    "assignment": assigned,
    "embedding": lambda s: functional.embedding(s.index(s.shape(), 6), s.real([6, s.size()])),
}
# torch refuses these a tensor with no elements, or warns.
NEVER_EMPTY = {
    *("amax", "amin", "whole tensor max", "whole tensor min", "max with index", "argmax"),
    *("all and any", "var", "std"),
}


def results(case, source):
    """What a case returns, and the gradients of a weighted sum of that."""
    phase = source.real([], tame=True).detach()  # Constant weights would fold a backward pass away.
    outputs = case(source)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    smooth = [y for y in outputs if y.requires_grad]
    weights = [(torch.arange(y.numel()).cos().view(y.shape) + phase).to(y) for y in smooth]
    gradients = smooth and torch.autograd.grad(smooth, source.leaves, weights, allow_unused=True)
    return [t.detach() for t in (*outputs, *gradients) if t is not None]


def native_for(tape, steady=()):
    return Workspace(Executable(tape, steady))


def compiled(function, *tensors, steady=()):
    return native_for(FlatGraph(lambda each: function(*each), tensors).tape, steady)


def check(cases, seed, dtype, backend=native_for, tolerance=None, **kinds):
    """Compile ``cases`` as one graph, and run it on other numbers than it was recorded on."""
    torch.manual_seed(seed)
    sources = {name: Source(f"{seed}{name}", dtype, **kinds) for name in cases}
    for name, case in cases.items():
        results(case, sources[name])
    fills = [fill for source in sources.values() for fill in source.fills]
    labels = []

    def function(tensors):
        memory, found = iter(tensors), []
        labels.clear()
        for name, case in cases.items():
            found += results(case, Source(f"{seed}{name}", dtype, memory=memory, **kinds))
            labels.extend([name] * (len(found) - len(labels)))
        return found

    recorded, others = ([fill() for fill in fills] for _ in range(2))
    steady = {slot for slot in range(len(recorded)) if random.Random(slot + seed).random() < 0.4}
    native = backend(FlatGraph(function, recorded).tape, steady)
    native(recorded)
    tolerance = tolerance or (2e-4 if dtype is torch.float32 else 1e-8)
    for actual, expected, name in zip(native(others), function(others), labels, strict=True):
        allowed = 2e-4 if expected.dtype is torch.float32 else tolerance
        torch.testing.assert_close(
            actual,
            expected,
            rtol=allowed * expected.is_floating_point(),
            atol=allowed * expected.is_floating_point(),
            equal_nan=True,
            msg=lambda text, name=name: f"{name}, seed {seed}: {text}",
        )
    return native

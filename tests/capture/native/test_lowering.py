"""Every lowered operator agrees with torch, in values and in gradients."""

import shutil
from functools import partial
from importlib.util import find_spec

import pytest
import scipy.special
import torch

from pyro_devguide.capture.loops import lowering, pointwise
from pyro_devguide.capture.loops import schedule as loops
from pyro_devguide.capture.loops.rules import RULES
from tests.support import emulation
from tests.support.native import CASES, NEVER_EMPTY, check, compiled

pytestmark = pytest.mark.filterwarnings("ignore:(std|var)... degrees of freedom")

KINDS = {
    "plain": (torch.float32, {}),
    "special": (torch.float32, {"special": True}),
    "special doubles": (torch.float64, {"special": True}),
    "empty": (torch.float64, {"empty": True}),
}
GROUPS = 4


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def check_group(group, kind, seed, **how):
    dtype, options = KINDS[kind]
    names = [name for name in CASES if not (kind == "empty" and name in NEVER_EMPTY)]
    check({name: CASES[name] for name in names[group::GROUPS]}, seed, dtype, **options, **how)


@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.parametrize("kind", KINDS)
def test_operators_agree_with_torch(kind, group):
    check_group(group, kind, seed=list(KINDS).index(kind))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 20))
def test_more_seeds(seed, monkeypatch):
    if seed % 8 < 4:  # As if all loops were long.
        monkeypatch.setattr(loops, "_HOT", 0)
    for group in range(GROUPS):
        check_group(group, list(KINDS)[seed % len(KINDS)], seed)


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
@pytest.mark.parametrize("group", range(GROUPS))
def test_clang_agrees_too(group, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    check_group(group, ("special", "special doubles")[group % 2], seed=20)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ziglang"), reason="the compiler extra is not installed")
@pytest.mark.parametrize("group", range(GROUPS))
def test_the_compiler_of_the_extra_agrees_too(group, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    check_group(group, ("special", "special doubles")[group % 2], seed=22)


@pytest.mark.slow
@pytest.mark.skipif(not emulation.AVAILABLE, reason="it takes QEMU and gcc for aarch64")
@pytest.mark.parametrize("group", range(GROUPS))
@pytest.mark.parametrize("kind", ["special", "special doubles"])
def test_aarch64_agrees_too(kind, group, tmp_path):
    check_group(group, kind, seed=21, backend=partial(emulation.Emulated, folder=tmp_path))


def test_the_cases_reach_every_rule(monkeypatch):
    class Lowered(Exception):
        pass

    def only_lower(tape, steady):
        lowered = lowering.lower(tape, tape.inputs)
        left = {step.op for step in lowered.steps if hasattr(step, "op")}
        reached.update(node.op for node in tape.nodes if node.op not in left)
        raise Lowered

    reached = set()
    for seed in range(4):
        with pytest.raises(Lowered):
            check(CASES, seed, torch.float32, only_lower)
    assert {op for op in RULES if getattr(op, "namespace", None) == "aten"} - reached == set()
    assert pointwise.NAMES - {getattr(op, "_opname", None) for op in reached} == set()


@pytest.mark.parametrize("threads", [1, 3])
def test_loops_that_threads_divide(threads, monkeypatch, set_threads):
    monkeypatch.setattr(loops, "_CHUNK", 64)
    monkeypatch.setattr(loops, "_HOT", 0)
    set_threads(threads)
    names = ["sum", "amax", "logsumexp", "var", "all and any", "max with index", "softmax", "mul"]
    cases = {f"{name} {i}": CASES[name] for name in names for i in range(3)}
    assert "dg_spread(dg_kernel" in check(cases, 0, torch.float64, special=True).executable.source


def test_long_sums_keep_their_digits_on_any_number_of_threads(set_threads):
    x, ones = torch.full((30_000, 8), 0.1), torch.ones(30_000)
    native = compiled(lambda x, ones: [x.exp().sum(), x.exp().sum(0), ones @ x], x, ones)
    found = []
    for threads in (1, 2):
        set_threads(threads)
        found.append([each.clone() for each in native([x, ones])])
    assert not native.executable.aten_calls and all(map(torch.equal, *found))
    exact = [x.double().exp().sum(), x.double().exp().sum(0), x.double().sum(0)]
    torch.testing.assert_close(found[0], exact, rtol=5e-6, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_are_exact_to_a_few_roundings(dtype):
    functions = {
        torch.log1p: scipy.special.log1p,
        torch.expm1: scipy.special.expm1,
        torch.tanh: lambda x: torch.tanh(torch.as_tensor(x)),
        torch.sigmoid: scipy.special.expit,
        torch.nn.functional.logsigmoid: scipy.special.log_expit,
        torch.lgamma: scipy.special.gammaln,
        torch.digamma: scipy.special.digamma,
        lambda x: x.polygamma(1): lambda x: scipy.special.polygamma(1, x),
    }
    positive = torch.logspace(-15, 15, 1501, dtype=dtype)
    x = torch.cat([positive, -positive[positive < 0.9], -torch.arange(1.3, 30, dtype=dtype)])
    found = compiled(lambda x: [function(x) for function in functions], x)([x])
    eps = torch.finfo(dtype).eps
    for i, (actual, exact) in enumerate(zip(found, functions.values(), strict=True)):
        expected = torch.as_tensor(exact(x.double().numpy())).to(dtype)
        near_a_root = 30 * eps if i in (5, 6) else torch.finfo(dtype).tiny
        torch.testing.assert_close(
            actual, expected, rtol=30 * eps, atol=near_a_root, equal_nan=True
        )


@pytest.mark.parametrize("bad", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize(
    "access",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_put([i], x[:2]),
    ],
)
def test_an_index_out_of_range_raises_before_any_write(access, bad):
    x, index = torch.arange(5.0), torch.tensor([1, 4])
    native = compiled(lambda x, i: [access(x, i), x.add_(1)][:1], x, index)
    with pytest.raises(IndexError):
        native([x, torch.tensor([1, bad])])
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_inputs_are_overwritten_only_after_all_have_been_read():
    def function(a, b):
        new = b.flip(0) + a, a.sum() * a.roll(1), a.clone()
        a.copy_(new[0]), b.copy_(new[1] + new[2])
        return [new[2]]

    for size in (1, 5, 2000):
        ours = [torch.randn(size, dtype=torch.float64) for _ in range(2)]
        theirs, native = [each.clone() for each in ours], compiled(function, *ours)
        for _ in range(2):
            torch.testing.assert_close([*native(ours), *ours], [*function(*theirs), *theirs])


def test_an_input_of_another_size_is_refused():
    native = compiled(lambda x: [x.exp()], torch.ones(9))
    with pytest.raises(RuntimeError, match="laid out"):
        native([torch.ones(3)])


def test_a_quotient_is_exact_unless_it_is_only_summed():
    x, width = 49 * torch.arange(1.0, 1000, dtype=torch.float64), torch.tensor(49.0).double()
    native = compiled(lambda x, y: [(x / y).floor().sum(), (x.sqrt() / y).sum()], x, width)
    assert (x * (1 / width)).floor().sum() < native([x, width])[0] == 999 * 500
    torch.testing.assert_close(native([x, width])[1], (x.sqrt() / width).sum())

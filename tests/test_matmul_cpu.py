"""The CPU's kernels: each family, tile and instruction set, against numpy's float64."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from products import BOUNDS, error, guarded, operand, wide

import toolkit as tk
from toolkit import plans
from toolkit.backends.cpu import defaults, jit, pool, runtime, schemes
from toolkit.backends.cpu.defaults import configure
from toolkit.backends.cpu.gemm import gemm
from toolkit.dtypes import Block
from toolkit.kernel import isa
from toolkit.kernel.llvm import LLVMBuilder

# Matrix units, with every instruction replaced by its portable definition.
EMULATED_AMX = isa.Isa("amx", "", 16, 32, frozenset())
FORMATS = [dtype.name for dtype in tk.dtypes() if isinstance(dtype, Block)]
PAIRS = [
    ("float32", "float32", "fast"),
    ("bfloat16", "bfloat16", "highest"),
    ("float16", "q4_k", "fast"),
    ("float32", "q8_0", "fast"),
    ("uint8", "int8", "highest"),
    ("int8", "int4", "highest"),
]


def plan_of(x, w, **options):
    with plans.recording() as launched:
        tk.matmul(x, w.T, **options)
    return launched[0]


def check(x, w, precision, config=None):
    """Operands and result end at a protected page; the weight is owned or borrowed by turns."""
    exact = getattr(x.dtype, "is_integer", False)
    out = guarded(tk.asarray(np.zeros((len(x), len(w)), "i4" if exact else "f4")))
    tk.matmul(guarded(x), w.T, precision=precision, config=config, out=out)
    limit = 0 if exact else BOUNDS[precision]
    assert error(out, wide(x) @ wide(w).T) <= limit, (x, w, config)


def random_config(rng, family, lanes):
    tiles = "amx" in family
    config = {
        "family": family,
        "mr": rng.choice([16, 32] if tiles else [1, 3, 5]),
        "nr": (lanes // 2 if "64" in family else lanes) * rng.integers(1, 3 if tiles else 4),
        "mc": rng.integers(1, 40),
        "nc": rng.integers(1, 70),
        "threads": rng.integers(1, 4),
    }
    if family in ("float32", "scaled_int8"):
        config["unpack"] = rng.integers(2)
    return config if family == "scaled_int16" else config | {"kc": rng.integers(1, 400)}


def check_families(a, b, precision, wanted=lambda family: True):
    rng = np.random.default_rng(list(f"{a}{b}{runtime.isa().name}".encode()))
    depth = 768 if tk.dtype(b).block_size > 4 else 601
    x, w = operand(rng, a, (37, depth)), operand(rng, b, (53, depth))
    families = list(filter(wanted, plan_of(x, w, precision=precision).space["family"]))
    assert families
    for family in families:
        weight = guarded(w) if rng.integers(2) else w
        check(x, weight, precision, random_config(rng, family, runtime.isa().lanes))


@pytest.mark.parametrize(("a", "b", "precision"), PAIRS)
def test_every_family(a, b, precision, each_isa):
    check_families(a, b, precision)


@pytest.mark.parametrize(("a", "b", "precision"), PAIRS[:3] + PAIRS[4:5])
def test_matrix_units_in_emulation(a, b, precision, restore_isa):
    tk.set_isa(EMULATED_AMX)
    check_families(a, b, precision, lambda family: "amx" in family)


@pytest.mark.parametrize("name", FORMATS)
def test_every_block_format(name):
    rng = np.random.default_rng(0)
    w = operand(rng, name, (19, 512))
    check(x := operand(rng, "float32", (16, 512)), w, "fast")
    singly = [tk.matmul(row, guarded(w).T, precision="fast").numpy() for row in x]
    assert error(singly, wide(x) @ wide(w).T) < BOUNDS["fast"]


@pytest.mark.parametrize(("name", "depth"), [("q4_0", 96), ("q8_0", 576), ("q6_k", 512)])
def test_a_few_rows_by_borrowed_blocks(name, depth, each_isa):
    rng = np.random.default_rng(depth)
    x, w = operand(rng, "float16", (3, 5, depth)), guarded(operand(rng, name, (3, 70, depth)))
    with plans.recording() as launched:
        got = tk.matmul(guarded(x), w.transpose(0, 2, 1), precision="fast", dtype="float32")
    assert launched[0].config["family"] == "direct"
    assert 1e-4 < error(got, wide(x) @ wide(w).transpose(0, 2, 1)) < 8e-3


@pytest.mark.parametrize("extremes", [(-64, 64), (-65, 0), (0, 65)])
def test_weights_of_seven_bits_and_just_past_them(extremes, each_isa):
    x, codes = np.full((9, 70), 255, "u1"), np.resize(np.array(extremes, "i1"), (70, 20))
    w = tk.asarray(codes)
    np.testing.assert_array_equal(x @ w, x.astype(int) @ codes)
    w[:, 0] = codes[:, 0] = -128
    np.testing.assert_array_equal(x @ w, x.astype(int) @ codes)


@pytest.mark.parametrize(
    ("types", "shape", "depth"),
    [
        ("float32 float32", (2, 5, 11), 20001),
        ("float32 q4_k", (1, 2, 9), 20480),
        ("uint8 int8", (1, 6, 7), 150000),
        ("int16 int16", (1, 1, 1), 300000),
    ],
)
def test_long_sums_go_by_slabs(types, shape, depth):
    rng, (batches, m, n), (a, b) = np.random.default_rng(0), shape, types.split()
    x, w = operand(rng, a, (batches, m, depth)), operand(rng, b, (n, depth))
    bias, exact = np.arange(n), "int" in a
    got = tk.matmul(guarded(x), guarded(w).T, bias=bias, alpha=2, dtype="int64" if exact else None)
    assert error(got, 2 * wide(x) @ wide(w).T + bias) <= (0 if exact else 3e-6)


def test_a_tall_matrix_by_itself_takes_little_room():
    x = np.ones((400_000, 24), "f4")
    tk.matmul(x[:100_000].T, x[:100_000])
    tracemalloc.start()
    assert (tk.matmul(x.T, x, config={"threads": 2}).numpy() == len(x)).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes // 16


def test_a_long_product_goes_in_rounds(monkeypatch):
    monkeypatch.setattr(defaults, "_PRODUCTS_PER_ROUND", 1)
    rng, config = np.random.default_rng(0), {"mc": 7, "nc": 16, "threads": 2}
    x, w = operand(rng, "float32", (141, 33)), operand(rng, "float32", (283, 33))
    check(x, w, "highest", config)
    rounds, runner = [], pool.runner()
    monkeypatch.setattr(pool, "runner", lambda: lambda *args: rounds.append(runner(*args)))
    check(x, w, "highest", config)
    assert len(rounds) > 1


@pytest.mark.parametrize("rows", [1, 3, 50])
@pytest.mark.parametrize(
    "dtype",
    [
        "float8_e4m3fn", "float4_e2m1fn", "q5_1", "iq4_xs",
        tk.affine("uint4", group=32), tk.affine("int8", axis=0), tk.affine("int8", group=8),
    ],
    ids=str,
)  # fmt: skip
def test_the_default_kernels_at_full_precision(dtype, rows):
    rng = np.random.default_rng(rows)
    w = operand(rng, dtype, (21, 256))
    check(operand(rng, "float32", (rows, 256)), guarded(w) if rows == 3 else w, "highest")


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 20001), (1, 37, 45), (4, 70, 3), (43, 19, 35)])
def test_numpy_operands_in_both_orders(m, n, k, each_isa):
    rng = np.random.default_rng(0)
    for turned in (False, True):
        x, w = (operand(rng, "float32", (k, size) if turned else (size, k)) for size in (m, n))
        x, w = (guarded(each).T if turned else guarded(each) for each in (x, w))
        assert error(x @ w.T, wide(x) @ wide(w).T) < 3e-6


@pytest.mark.parametrize("rows", [1, 40])
def test_extreme_bytes_do_not_saturate(rows, each_isa):
    x, w = np.full((rows, 999), 255, "u1"), tk.asarray(np.full((999, 20), -128, "i1"))
    assert ((x @ w).numpy() == -999 * 255 * 128).all()


def test_a_spike_in_both_operands_does_not_overflow_their_sum():
    x, w = np.eye(30, 512, dtype="f4"), np.eye(30, 512, 2, dtype="f4") + np.eye(30, 512, dtype="f4")
    assert error(tk.matmul(x, w.T, precision="fast"), x.astype("f8") @ w.T) < 1e-4


@pytest.mark.parametrize("precision", BOUNDS)
def test_the_bounds_hold_at_the_longest_depth(precision):
    rng = np.random.default_rng(0)
    for weight, rows in (("float32", 1), ("float32", 40), ("q4_k", 40)):
        check(operand(rng, "float32", (rows, 16384)), operand(rng, weight, (48, 16384)), precision)


@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1e18, 1e35])
@pytest.mark.parametrize("weight", ["float32", "q4_0"])
def test_fast_products_at_any_scale(weight, scale):
    rng = np.random.default_rng(0)
    x = tk.asarray(rng.standard_normal((30, 544), "f4") * np.float32(scale))
    check(x, operand(rng, weight, (17, 544)), "fast")


def test_a_zero_point_adds_no_bias():
    rng = np.random.default_rng(0)
    x, w = np.abs(rng.standard_normal((8, 4096), "f4")), rng.standard_normal((64, 4096), "f4")
    w[0, :2] = 100, -130
    for rows in (1, 8):
        check(tk.asarray(x[:rows]), tk.quantize(w, "uint8"), "highest")


def test_a_block_format_of_eight_bits_a_value():
    rng, form = np.random.default_rng(0), tk.block_format(bits=6, group=16, offset=True)
    assert form.bits == 8
    check(operand(rng, "float32", (1, 32)), operand(rng, form, (2, 32)), "highest")


def test_the_config_of_long_sums_can_be_passed_back():
    rng = np.random.default_rng(0)
    x, w = operand(rng, "float32", (9, 20001)), operand(rng, tk.affine("int8", axis=0), (17, 20001))
    check(x, w, "fast", plan_of(x, w, precision="fast").config)


def test_aligned_vectors_do_not_overflow_rounded_sums():
    x = np.ones((30, 1024), "f4")
    assert error(tk.matmul(x, x.T, precision="fast"), np.full((30, 30), 1024.0)) < 8e-3


@pytest.mark.parametrize("target", [EMULATED_AMX, isa.capped("amx")], ids=["emulated", "native"])
def test_highest_keeps_bfloat16_subnormals(target, restore_isa):
    tk.set_isa(target)
    tiny, large = (np.full((40, 64), 2.0**e).astype(ml_dtypes.bfloat16) for e in (-130, 100))
    for x, w in ((tiny, large), (large, tiny), (large, tk.asarray(tiny))):
        assert (tk.matmul(x, w.T, dtype="float32").numpy() == 2.0**-24).all()


@pytest.mark.parametrize(("depth", "precision"), [(1, "fast"), (1, "highest"), (0, "highest")])
def test_no_decoded_copy_of_a_block_weight(depth, precision):
    w = tk.frombuffer(bytes(2048 * 2048 // 32 * 18), "q4_0", (2048, 2048))
    x, weight = np.ones((40, 2048), "f4"), w.T if depth else w
    tk.matmul(x, weight[:, :64], precision=precision)
    tracemalloc.start()
    tk.matmul(x, weight, precision=precision, config={"threads": 2})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * w.nbytes  # float32 would take 7 times as much


def test_a_long_integer_dot_product_is_exact_and_copies_nothing():
    x = np.random.default_rng(0).integers(-128, 128, 3_000_001, "i1")
    shifted = tk.frombuffer(x, tk.affine("int8", scale=1, zero_point=5), x.shape)
    want = ((x.astype("i8") - 5) ** 2).sum()
    assert tk.matmul(shifted, shifted, dtype="int64").item() == want
    tracemalloc.start()
    assert tk.matmul(shifted, shifted, dtype="int64").item() == want
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes // 10 and sum(x.nbytes for x in shifted.packed.values()) < 100


def test_changing_shapes_reuse_kernels():
    rng, sources = np.random.default_rng(0), set()
    for m, n, k in rng.integers(100, 130, (200, 3)):
        sources.add(plan_of(np.ones((m, k), "f4"), np.ones((n, k), "f4"))._job.code)
    assert len(sources) < 10


@pytest.mark.parametrize(
    ("name", "extras", "types", "instruction"),
    [
        ("neon", "", "float32 float32", "fmla"),
        ("neon", "dotprod", "float32 q4_0", "sdot"),
        ("neon", "dotprod i8mm", "uint8 int8", "usdot"),
        ("avx2", "avxvnni", "uint8 int8", "vpdpbusd"),
        ("avx512", "avx512vnni", "float32 float32", "vpdpwssd"),
        ("avx512", "avx512bf16", "bfloat16 bfloat16", "vdpbf16ps"),
        ("amx", "", "float32 q4_k", "tdpbf16ps"),
        ("amx", "", "uint8 int8", "tdpbusd"),
    ],
)
def test_other_processors_get_their_instructions(name, extras, types, instruction):
    target = next(each for each in isa.LADDER if each.name == name).adding({*extras.split()})
    x, w = (operand(np.random.default_rng(0), each, (64, 256)) for each in types.split())
    product = replace(plan_of(x, w).product, precision="fast")
    k, config = LLVMBuilder(target), configure(product, target, 1, {})
    gemm(k, product.shapeless, schemes.scheme(product, target, config))
    assert instruction in jit.assembly(k.text(), target)

"""Each instruction does what the ISA says, and each rule of the emulator trips on a small case."""

import attrs
import ml_dtypes
import numpy as np
import pytest

from gemmforge.core.kernel import Module
from gemmforge.core.launch import Argument, BoundLaunch, Launch, TensorMap
from gemmforge.errors import CheckFailed
from gemmforge_nvidia_hopper.emulator import EmulatedHopper

PROLOGUE = """
.extern .shared .align 1024 .b8 shared[];
.visible .entry test(.param .u64 result, .param .align 64 .b8 maps[256])
{
mov.u32 tid, %tid.x;
mov.u32 base, shared;
mov.u64 map, maps;
cvta.param.u64 map, map;
ld.param.u64 out, [result];
mad.wide.u32 mine, tid, 4, out;
mad.lo.u32 slot, tid, 4, base;
setp.eq.u32 first, tid, 0;
"""
SOURCE = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(ml_dtypes.bfloat16)


def aligned(values):
    store = np.zeros(values.nbytes + 256, np.uint8)
    array = store[-store.ctypes.data % 256 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    array[:] = values
    return array


def run(body, threads=128, grid=1, source=None, target=None, **options):
    """Runs statements on `out`, 64×64 words; map 0 reads SOURCE and map 1 writes `out`, in boxes of 32 rows."""
    device, out = EmulatedHopper(), aligned(np.zeros((64, 64), np.uint32))
    address = device.upload(out, writable=True)
    maps = (
        attrs.evolve(TensorMap(2, device.upload(aligned(SOURCE)), (64, 64), (128,), (64, 32), 128), **source or {}),
        attrs.evolve(TensorMap(4, address, (64, 64), (256,), (32, 32)), **target or {}),
    )
    text = PROLOGUE + body.replace(";", ";\n").replace(": ", ":\n") + "\nret;\n}"
    arguments = (Argument("result", "pointer", ""), Argument("maps", "tensor_maps", ""))
    launch = Launch("test", None, threads, arguments, 16384, **options)
    device.launch(device.load(Module(text, b"", {}, (".ptx", ".cubin"))), BoundLaunch(launch, grid, (address, maps)))
    device.download(address, out)
    return out


@pytest.mark.parametrize(
    ("statements", "a", "b", "expected"),
    [
        ("sub.s32 x, a, b;", 1, 3, -2),
        ("mul.hi.u32 x, a, b;", -1, -1, -2),
        ("mul.hi.s32 x, a, b;", -2, 3, -1),
        ("mad.lo.s32 x, a, -3, b;", 5, 1, -14),
        ("mad.wide.s32 w, a, b, -1; mov.b64 {_, x}, w;", -(2**31), 4, -3),
        ("cvt.s64.s32 w, a; mul.hi.u64 w, w, 16; cvt.u32.u64 x, w;", -1, 0, 15),
        ("mov.b64 w, {a, b}; shr.s64 w, w, 36; cvt.u32.u64 x, w;", 0, -32, -2),
        ("shr.s32 x, a, b;", -8, 40, -1),
        ("shr.u32 x, a, b;", -8, 32, 0),
        ("shl.b32 x, a, b;", 1, -1, 0),
        ("min.s32 x, a, b;", -1, 1, -1),
        ("abs.s32 x, a;", -5, 0, 5),
        ("max.u32 x, a, b;", -1, 1, -1),
        ("div.s32 x, a, b;", -7, 2, -3),
        ("rem.s32 x, a, b;", -7, 2, -1),
        ("bfe.s32 x, a, b, 4;", 0xE0, 4, -2),
        ("bfe.u32 x, a, b, 8;", 0x12345, 4, 0x34),
        ("setp.lt.s32 p, a, b; not.pred q, p; xor.pred p, p, q; selp.u32 x, 1, 2, p;", -1, 0, 1),
        ("setp.lt.u32 p, a, b; mov.u32 x, 1; @!p mov.u32 x, 2;", -1, 0, 2),
        ("shf.r.wrap.b32 x, a, b, 48;", 0x1111_2222, 0x3333_4444, 0x4444_1111),
        ("shf.l.clamp.b32 x, a, b, 48;", 1, 2, 1),
        ("prmt.b32 x, 0x33221180, b, a;", 0x8741, 0x7766_5544, 0xFF77_4411),
        ("cvt.rn.bf16x2.f32 x, a, b;", 0x3F80_8000, 0x3F81_8000, 0x3F80_3F82),  # ties go to even
        ("cvt.rn.f16x2.f32 x, a, b;", 0x477F_F000, 0xFFC0_0001, 0x7C00_7FFF),  # overflow; the chip's NaN
        ("mov.b32 {h, _}, a; cvt.f32.f16 x, h;", 0xC000, 0, 0xC000_0000),
        ("fma.rn.f32 x, a, b, 0f00000001;", 0x3F80_0800, 0x3F80_0800, 0x3F80_1001),  # rounded once, not twice
        ("setp.neu.f32 p, a, b; selp.u32 x, 1, 0, p;", 0x7FC0_0000, 0, 1),
        ("max.NaN.f32 x, a, b;", 0x7FC0_0000, 0, 0x7FFF_FFFF),
        ("max.NaN.f32 x, a, b;", 0x8000_0000, 0, 0),
        ("min.NaN.f32 x, a, b;", 0, 0x8000_0000, 0x8000_0000),
        ("rcp.approx.ftz.f32 x, a;", 0x8040_0000, 0, 0xFF80_0000),  # a subnormal counts as zero
        ("ex2.approx.ftz.f32 x, a;", 0xC302_0000, 0, 0),  # and 2 ** -130 becomes one
        ("cvt.rni.s32.f32 x, a;", 0xC020_0000, 0, -2),
        ("cvt.rni.s32.f32 x, a;", 0x7F80_0000, 0, 2**31 - 1),
        ("cvt.rni.s32.f32 x, a;", 0x7FC0_0000, 0, 0),
        ("mov.b64 w, {a, b}; cvt.rni.s32.f64 x, w;", 0, 0x7FF8_0000, -(2**31)),
        ("cvt.rn.f32.s32 x, a;", -(2**24) - 3, 0, 0xCB80_0002),
        ("cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 x, h;", 0xFF80_0000, 0x3F88_0000, 0xFE38),
        ("cvt.rn.satfinite.e5m2x2.f32 h, a, b; cvt.u32.u16 x, h;", 0xFFC0_0000, 0x4780_0000, 0x7F7B),
        ("st.shared.b32 [slot], a; st.shared.b8 [slot+1], b; ld.shared.s16 x, [slot];", 0x1234, 0x7F80, -0x7FCC),
    ],
)
@pytest.mark.parametrize("zero", ["mov.u32 z, 0;", "and.b32 z, tid, 0;"], ids=["uniform", "by lane"])
def test_arithmetic(statements, a, b, expected, zero):
    out = run(f"{zero} add.u32 a, z, {a}; add.u32 b, z, {b}; {statements} st.global.u32 [mine], x;")
    assert set(out[:2].ravel()) == {expected % 2**32}


def test_shuffles_and_branches_keep_warps_apart():
    out = run("""
        shfl.sync.idx.b32 x, tid, 3, 31, -1; shfl.sync.down.b32 y, tid, 1, 31, -1;
        setp.lt.u32 p, tid, 64; @p bra meet; add.u32 x, x, 1000;
        meet: bar.sync 0; st.global.u32 [mine], x; st.global.u32 [mine+512], y;""").ravel()
    tid = np.arange(128)
    np.testing.assert_array_equal(out[:128], tid // 32 * 32 + 3 + 1000 * (tid >= 64))
    np.testing.assert_array_equal(out[128:256], tid + (tid % 32 < 31))


def test_warps_may_write_neighbouring_bytes_and_update_one_word():
    out = run("""
        and.b32 at, tid, 31; shr.u32 warp, tid, 5; mad.lo.u32 at, at, 4, warp; add.u32 at, at, base;
        st.shared.b8 [at], tid; bar.sync 0; ld.shared.b32 x, [base+4]; red.global.max.s32 [out+4], x;
        red.global.add.f32 [out], 0f3F000000;""").ravel()
    assert (out[:1].view(np.float32)[0], out[1]) == (64, 0x6141_2101)


def test_an_integer_that_begins_like_poison_is_stored():
    assert run("mov.u32 x, never; st.global.u32 [mine], 0xFFED0001;")[0, 0] == 0xFFED_0001


def wait(label, barrier, parity):
    return f"{label}: mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity}; @!done bra {label};"


LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
MULTIPLY = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
CLUSTER_SYNC = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"

# Two workgroups each multicast half of SOURCE to both, twice into one slot, and sum SOURCE[:, :16] @ SOURCE[:8, :16].T.
PIPELINE = f"""
    add.u32 full, base, 8192; add.u32 empty, base, 8200; mov.u32 rank, %cluster_ctarank;
    @first mbarrier.init.shared.b64 [full], 1; @first mbarrier.init.shared.b64 [empty], 2;
    fence.mbarrier_init.release.cluster; {CLUSTER_SYNC}
    griddepcontrol.wait; mov.u32 phase, 0; setp.lt.u32 consumer, tid, 128; @consumer bra consume;
    elect.sync _|leader, -1; shl.b32 row, rank, 5; mad.lo.u32 half, rank, 4096, base;
    produce: xor.b32 before, phase, 1; {wait("drained", "empty", "before")}
    @leader mbarrier.arrive.expect_tx.shared.b64 _, [full], 8192;
    @leader {LOAD}.multicast::cluster [half], [map, {{0, row}}], [full], 3;
    add.u32 phase, phase, 1; setp.lt.u32 more, phase, 2; @more bra produce;
    {wait("tail", "empty", 1)} ret;
    consume: and.b32 start, base, 0x3FFFF; shr.u32 start, start, 4; mov.b64 matrix, {{start, 0x40000040}};
    setp.lt.u32 signals, tid, 2; mapa.shared::cluster.u32 remote, empty, tid;
    step: {wait("filled", "full", "phase")} setp.ne.u32 keep, phase, 0;
    wgmma.fence.sync.aligned; {MULTIPLY} {{d0, d1, d2, d3}}, matrix, matrix, keep, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    @signals mbarrier.arrive.shared::cluster.b64 _, [remote];
    add.u32 phase, phase, 1; setp.lt.u32 more, phase, 2; @more bra step;
    mad.lo.u32 slot, tid, 16, base; st.shared.v4.f32 [slot+12288], {{d0, d1, d2, d3}};
    fence.proxy.async; bar.sync 1, 128; shl.b32 row, rank, 4;
    @first {STORE} [map+128, {{0, row}}], [base+12288];
    @first cp.async.bulk.commit_group; @first cp.async.bulk.wait_group.read 0;
"""


UNORDERED = (
    "may not have landed|may still read|more arrivals|two phases early"  # which comes first depends on the schedule
)


def run_pipeline(body):
    return run(body, threads=160, grid=2, cluster=2, overlapped=True, target={"box": (32, 16)})


def test_pipeline():
    product = 2 * SOURCE[:, :16].astype(np.float32) @ SOURCE[:8, :16].T.astype(np.float32)
    thread, register = np.ogrid[:128, :4]
    expected = product[thread // 32 * 16 + thread % 32 // 4 + register // 2 * 8, thread % 4 * 2 + register % 2]
    np.testing.assert_array_equal(run_pipeline(PIPELINE)[:32, :32].view(np.float32).reshape(2, 128, 4), [expected] * 2)


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        (wait("filled", "full", "phase"), "", UNORDERED),
        ("@!done bra filled;", "", UNORDERED),
        (wait("drained", "empty", "before"), "", UNORDERED),
        ("[full], 8192", "[full], 8208", "deadlock.*try_wait"),
        ("wgmma.wait_group.sync.aligned 0;", "", "TMA|wgmma at line .* may still read"),
        ("wgmma.commit_group.sync.aligned;", "", "wgmma at line .* may still read"),
        ("wgmma.commit_group", "mov.f32 x, d1; wgmma.commit_group", "d1 belongs to a wgmma in flight"),
        ("1, 1, 0, 0;", f"1, 1, 0, 0; {MULTIPLY} {{d1, d0, d2, d3}}, matrix, matrix, 1, 1, 1, 0, 0;", "another shape"),
        ("1, 1, 0, 0;", f"1, 1, 0, 0; {MULTIPLY} {{a, b, c, d}}, {{d0, d1, d2, d3}}, matrix, 0, 1, 1, 0;", "of A is"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
        ("wgmma.fence.sync.aligned;", "wgmma.fence.sync.aligned; mov.f32 d0, 0;", "no wgmma.fence"),
        ("setp.ne.u32 keep, phase, 0", "mov.pred keep, 1", "cp.async.bulk.*stores poison"),
        ("fence.proxy.async;", "", r"cp.async.bulk.*no fence.proxy.async follows the write at line \d+"),
        ("bar.sync 1, 128;", "", "races with the write"),
        ("bar.sync 1, 128;", "bar.sync 1, 160;", "deadlock.*bar.sync"),
        ("@first cp.async.bulk.commit_group;", "", "exits while the TMA store"),
        ("@first cp.async.bulk.wait_group", "@!first cp.async.bulk.wait_group", "exits while the TMA store"),
        ("@first cp.async.bulk.commit", "st.shared.u32 [slot+12288], 0; @first cp.async.bulk.commit", "may still read"),
        (wait("tail", "empty", 1), "", "has exited|exits while the peer's access"),
        (CLUSTER_SYNC, "bar.sync 0;", "initializ"),
        ("fence.mbarrier_init.release.cluster;", "", "races with the mbarrier's initialization"),
        ("griddepcontrol.wait;", "", "before griddepcontrol.wait"),
        ("{0, row}], [full]", "{4, row}], [full]", "not a multiple of 16 bytes"),
        ("[full], 3;", "[full], 7;", "does not name workgroups"),
        ("0x40000040", "0x40000400", "reaches past"),
        ("step: ", "step: setp.lt.u32 early, tid, 32; @early ret; ", "deadlock.*wgmma.fence"),
    ],
)
def test_broken_pipeline(old, new, finding):
    assert PIPELINE.count(old) == 1
    with pytest.raises(CheckFailed, match=finding):
        run_pipeline(PIPELINE.replace(old, new))


def load(x, y, size=4096):
    return f"""add.u32 full, base, 8192; @first mbarrier.init.shared.b64 [full], 1; bar.sync 0;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [full], {size};
        @first {LOAD} [base], [map, {{{x}, {y}}}], [full];
    """


@pytest.mark.parametrize(("x", "y"), [(-8, -3), (40, 50), (64, 0)])
def test_loads_fill_with_zeros(x, y):
    body = load(x, y) + wait("filled", "full", 0)
    body += f"@first {STORE} [map+128, {{0, 0}}], [base]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    out = run(body, source={"swizzle": 0, "extents": (61, 64)})[:32, :32].copy().view(SOURCE.dtype)
    np.testing.assert_array_equal(out, np.pad(SOURCE[:, :61], 128)[128 + y :, 128 + x :][:32, :64])


@pytest.mark.parametrize("transposed", [False, True])
def test_wgmma_without_swizzle(transposed):
    """Boxes of 16-byte rows are stacks of core matrices."""
    body = load(0, 0, 2048) + f"@first {LOAD} [base+1024], [map, {{8, 0}}], [full]; " + wait("filled", "full", 0)
    body += f"""mov.b64 a, 0x0000000800400040; mov.b64 b, {"0x0000004000080040" if transposed else "a"};
        wgmma.fence.sync.aligned; {MULTIPLY} {{d0, d1, d2, d3}}, a, b, 0, 1, 1, 0, {int(transposed)};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; st.global.f32 [mine], d0;"""
    out = run(body, source={"swizzle": 0, "box": (8, 64)})[:2].view(np.float32).reshape(4, 8, 4)
    source = SOURCE.astype(np.float32)
    product = source[:, :16] @ (source[:16, :8] if transposed else source[:8, :16].T)
    np.testing.assert_array_equal(out, product.reshape(4, 16, 8)[:, :8, ::2])


def test_stores_write_whole_chunks():
    body = f"""st.shared.u32 [slot], 7; fence.proxy.async; bar.sync 0; @first {STORE} [map+128, {{0, 0}}], [base];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    out = run(body, target={"extents": (5, 1)})
    assert out[0, :9].tolist() == [7] * 8 + [0]


def test_transposing_matrix_store():
    out = run("""and.b32 row, tid, 31; shl.b32 x, row, 1; mad.lo.u32 x, x, 0x10001, 0x10000;
        mad.lo.u32 at, tid, 16, base;
        stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [at], {x}; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {y}, [at];
        st.global.u32 [mine], y;""")
    np.testing.assert_array_equal(out[0, :32].view(np.uint16).reshape(8, 8), np.arange(64).reshape(8, 8).T)


NEXT_WARP = "xor.b32 other, slot, 128; "
TWO_PHASES = """@first mbarrier.init.shared.b64 [base], 1; bar.sync 0; setp.lt.u32 p, tid, 32; @!p bra late;
    @first mbarrier.arrive.shared.b64 _, [base]; @first mbarrier.arrive.shared.b64 _, [base]; late: bar.sync 0;"""


@pytest.mark.parametrize(
    ("body", "options", "finding"),
    [
        ("popc.b32 x, tid;", {}, r"line 13 `popc.b32 x, tid;`: unknown instruction"),
        ("add.sat.s32 x, tid, 1;", {}, "unknown instruction"),
        ("mov.u32 x, %ctaid.y;", {}, "unknown operand"),
        ("bra nowhere;", {}, "unknown label"),
        ("@first bra end; end: ", {}, "lanes of a warp diverge"),
        ("@never ret;", {}, "never was never written"),
        ("st.global.u32 [mine], never;", {}, "stores poison"),
        ("ld.shared.f32 x, [slot]; mul.f32 x, x, 0f00000000; st.global.f32 [mine], x;", {}, "poison: line 13"),
        ("@first mov.f32 x, 0; cvt.rn.f16.f32 h, x; st.global.b16 [mine], h;", {}, "stores poison"),
        ("st.global.v2.u32 [mine], {tid, tid};", {}, "not aligned to 8"),
        ("st.global.u32 [mine+16000], tid;", {}, "outside the result"),
        ("ld.global.nc.u32 x, [0];", {}, "outside the 64-byte blocks"),
        ("st.global.u32 [mine], tid;", {"grid": 2}, "both store the byte"),
        ("ld.shared.v4.u32 {a, b, c, d}, [slot];", {}, "not aligned to 16"),
        ("ld.shared.u32 x, [slot+16000];", {}, "outside the workgroup's"),
        ("st.shared.u32 [base], tid;", {}, "two warps race"),
        ("st.shared.u32 [base], tid;", {"threads": 32}, "two lanes race"),
        (NEXT_WARP + "st.shared.u32 [slot], 0; ld.shared.u32 x, [other];", {}, "races with the write.*line 14"),
        (NEXT_WARP + "st.shared.b8 [slot+1], 0; ld.shared.u16 x, [other];", {}, "races with the write"),
        (NEXT_WARP + "ld.shared.u32 x, [other]; st.shared.b8 [slot+3], 0;", {}, "races with the read"),
        ("st.global.b8 [out], tid;", {}, "both store the byte"),
        ("red.global.add.f32 [out], never;", {}, "adds poison"),
        (NEXT_WARP + "ld.shared.u32 x, [other]; st.shared.u32 [slot], 0;", {}, "races with the read.*line 14"),
        (load(0, 0) + "ld.shared.u32 x, [slot];", {}, "ld.shared.*may not have landed"),
        ("ld.shared.u32 x, [slot]; " + load(0, 0).replace("bar.sync 0;", ""), {}, "races with the read"),
        (load(0, 0), {}, "exits while the TMA load"),
        (load(0, 0) + "@first st.shared.u32 [full], 0; bar.sync 0; " + wait("w", "full", 0), {}, "overwritten"),
        (TWO_PHASES + wait("w", "base", 1), {}, "two phases early"),
        ("bar.arrive 1, 256; bar.arrive 1, 256;", {}, "arrives twice"),
        (f"@first {STORE} [map+128, {{0, -1}}], [base];", {}, "may not be negative"),
        (f"@first {STORE} [map+128, {{0, 0}}], [base+16];", {}, "not aligned to 128"),
        ("prefetch.tensormap [map+256];", {}, "no tensor map"),
        ("setmaxnreg.inc.sync.aligned.u32 232;", {"threads": 384}, "deadlock.*setmaxnreg"),
        ("", {"grid": 3, "cluster": 2}, "whole clusters"),
        ("", {"source": {"base": 2}}, "base aligned"),
        ("", {"source": {"strides": (130,)}}, "strides that are multiples of 16"),
        ("", {"source": {"extents": (0, 64)}}, "extents from 1"),
        ("", {"source": {"box": (64, 264)}}, "box sizes"),
        ("", {"source": {"box": (4, 8), "swizzle": 0}}, "box rows of a multiple"),
        ("", {"source": {"swizzle": 64}}, "as long as its swizzle"),
    ],
)
def test_finding(body, options, finding):
    with pytest.raises(CheckFailed, match=finding):
        run(body, **options)

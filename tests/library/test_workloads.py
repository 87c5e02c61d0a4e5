"""The readers, on samples of each format and on those samples as people save them."""

import csv
import json
import tracemalloc
from pathlib import Path

import pytest

from gemmforge import RequestError, workloads
from gemmforge.workloads import Defaults, Workload

SAMPLES = [path for path in sorted(Path(__file__).with_name("samples").iterdir()) if "expected" not in path.name]
SAVED = {
    "as it is": lambda text: text.encode(),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "as UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with CR": lambda text: text.replace("\n", "\r").encode(),
    "with a title": lambda text: f"Größen, März\n\n# a comment\n{text}".rstrip().encode("cp1252"),
}


def rows(workload):
    return [",".join(map(str, (*row, count))) for row, count in workload.rows().items()]


@pytest.fixture
def read(tmp_path):
    def read(text, name="file", **defaults):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return workloads.read(tmp_path / name, Workload(Defaults(**defaults)))

    return read


@pytest.mark.filterwarnings("error")  # such as that of a file left open
@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_samples(sample, saved, read):
    workload = read(SAVED[saved](sample.read_text()), sample.stem)
    assert rows(workload) == sample.with_suffix(".expected.csv").read_text().split()[1:]
    assert not workload.unread


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("sample", [path for path in SAMPLES if path.suffix == ".csv"], ids=lambda path: path.stem)
def test_other_separators(sample, separator, read):
    table = csv.reader(sample.read_text().splitlines(), skipinitialspace=True)
    workload = read("\n".join(map(separator.join, table)), sample.name)
    assert rows(workload) == sample.with_suffix(".expected.csv").read_text().split()[1:]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("K;N;M\n4.096;1 024;8,0", ["8,1024,4096,1,bf16,bf16,bf16,rcr,1"]),
        ('#,m,n,k,note\n1,2,3,1E+03,"two\n# lines"\nm,k,n\n2,1000,3', ["2,3,1000,1,bf16,bf16,bf16,rcr,2"]),
        ("m,n,k,B,transA,transB,dtype\n1,2,3,4,t,n,TF32", ["1,2,3,4,tf32,tf32,f32,rcc,1"]),
        ("layer,m,n,k\nup,1,2,3\nTotal,1,2,3", ["1,2,3,1,bf16,bf16,bf16,rcr,1"]),
        ("m,n,k,a,b\n1,2,3,uint8,int8", ["1,2,3,1,u8,i8,i32,rcr,1"]),
        ("m,n,k,note\n,,,Decoder\n1,2,3", ["1,2,3,1,bf16,bf16,bf16,rcr,1"]),
        ("\x1b[32m1x2:2x3\x1b[0m", ["1,3,2,1,f32,f32,f32,rrr,1"]),
        (
            "onednn_verbose,v1,17.5,primitive,exec,gpu:0,matmul,x,undef,src:u8::blocked:ab::f0 wei:s8::blocked:ba::f0 "
            "dst:f16::blocked:ab::f0,attr-scales:src:0:f32+wei:2:f32 attr-zero-points:src:0:s32,,1x2:2x3,1e-05",
            ["1,3,2,1,u8,i8,f16,rcr,1"],
        ),
        ("m,n,k,d_type\n1,2,3,f32", ["1,2,3,1,bf16,bf16,f32,rcr,1"]),
        ("m,n,k,A dtype,b_dtype\n1,2,3,u8,i8", ["1,2,3,1,u8,i8,i32,rcr,1"]),
        ("m,n,k,Data Type\n1,2,4.096E+03,fp16", ["1,2,4096,1,f16,f16,f16,rcr,1"]),
        ("m,n,k,transB,outdtype\n1,2,3,T,f32", ["1,2,3,1,bf16,bf16,f32,crc,1"]),
        ("rocblas-bench -f GEMM -m1 -n2 -k3 --device $GPU", ["1,2,3,1,f32,f32,f32,ccc,1"]),
        ("results0.csv:GemmTunableOp_Half_NN,nn_1_2_3", ["1,2,3,1,f16,f16,f16,ccc,1"]),
        ('{"function": {"name": "x"}}\n- { M: 1, N: 2, K: 3, function: matmul }', ["1,2,3,1,bf16,bf16,bf16,ccc,1"]),
        ("\0" * 99 + "rocblas-bench -m 1 -n 2 -k 3", ["1,2,3,1,f32,f32,f32,ccc,1"]),
        ("hipblaslt-bench", None),
        ("[0] /x/hipblaslt-bench --sizem=5 \\\n  -n 6 --alpha -1 2>&1 | tee -k 9", ["5,6,128,1,f16,f16,f16,ccc,1"]),
        (
            "hipblaslt-bench --grouped_gemm -m 1 -m 2 -n 3 -n 4 -k 5 -k 6 -r s --compute_type xf32_r",
            ["1,3,5,1,tf32,tf32,f32,ccc,1", "2,4,6,1,tf32,tf32,f32,ccc,1"],
        ),
        ("hipblaslt-bench --a_type f8_r --b_type f4_r --scaleA 3 --scaleB 3", ["128,128,128,1,mxfp8,mxfp4,f16,ccc,1"]),
        ("hipblaslt-bench -r f8_r --d_type h\non gfx942", ["128,128,128,1,e4m3fnuz,e4m3fnuz,f16,ccc,1"]),
        ("rocblas-bench -f gemm_batched -r z --batch 3 --transposeB C", ["128,128,128,3,c128,c128,c128,crc,1"]),
        ("GemmTunableOp_c10::complex<float>_NN,nn_1_2_3", ["1,2,3,1,c64,c64,c64,ccc,1"]),
        ("--attr-fpmath=tf32 --strides=1x8::\\\n 8x4:4x2", ["8,2,4,1,tf32,tf32,f32,crr,1"]),
        ('--dt=f16 --dt= 8x4:4x2_n"a b # c*7" #1x1:1x1', ["8,2,4,1,f32,f32,f32,rrr,7"]),
    ],
)
def test_forms(text, wanted, read):
    if wanted is None:
        with pytest.raises(RequestError, match="no problem in a known form"):
            read(text)
    else:
        workload = read(text)
        assert (rows(workload), workload.unread) == (wanted, [])


def test_options_fill_in_what_is_unsaid(read):
    assert rows(read("m,n,k\n1,2,3", dtype="f16", out_dtype="f32", layout="CCR")) == ["1,2,3,1,f16,f16,f32,ccr,1"]
    assert rows(read("m,n,k,out_dtype\n1,2,3,f32", layout="ccr")) == ["1,2,3,1,bf16,bf16,f32,ccr,1"]
    for arch, kind in (("gfx942", "e4m3fnuz"), ("gfx950", "e4m3")):
        workload = read("M,N,K\n1,2,3", "a8w8_blockscale_untuned_gemm.csv", arch=arch, layout="ccc")
        assert rows(workload) == [f"1,2,3,1,{kind},{kind},bf16,rcr,1"]


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ("m,n,k\n1,2,3", "1,x,3", "n is 'x'"),
        ("m,n,k\n1,2,3", "1,-2,3", "n is '-2'"),
        ("m,n,k\n1,2,3", "1,2", "k is missing"),
        ("m,n,k\n1,2,3", "1,2,4,096", "more cells"),
        ("m,n,k\n1,2,3", "1,2,4.000", "may be 4 or 4000"),
        ("m,n,k\n1,2,3", "1,2,4.5", "not a whole number"),
        ("m,n,k\n1,2,3", "1,2,9999999999", "out of range"),
        ("m,n,k,dtype,layout\n1,2,3", "1,2,3,f17", "unknown type 'f17'"),
        ("m,n,k,dtype,layout\n1,2,3", "1,2,3,,abc", "layout 'abc'"),
        ("m,n,k\n1,2,3", "1,2,4.10E+03", "may have rounded"),
        ("name,m,n,k\nup,1,2,3", "down;1;2;3", "none under m, n and k"),
        ("m,n,k,layout,transA\n1,2,3", "1,2,3,rcr,N", "make it ccc"),
        ("\nrocblas-bench -m 1", "rocblas-bench -m 1 $TYPES", "'$TYPES' may hold more flags"),
        ("\nrocblas-bench -m 1", "- function: matmul", "spread over lines"),
        ("\n1x2:2x3", "--cfg=u8s8f32 1x2:2x3 --reset", "give them as --dt"),
        ("\nrocblas-bench -m 1", "rocblas-bench -m 1 -n", "n is missing"),
        ("\nrocblas-bench -m 1", "rocblas-bench --yaml all.yaml", "read that file"),
        ("\nrocblas-bench -m 1", "- { function: matmul, M: 1, N: 2, K: 3", "cut short"),
        ("\nrocblas-bench -m 1", "onednn_verbose,exec,cpu,matmul,x,undef,src_f32::blocked:ab", "cut short"),
        ("\nGemmTunableOp_Half_NN,nn_1_2_3", "GemmTunableOp_Half_NN,nn_1_2", "tn_M_N_K"),
        ("\n1x2:2x3", "1x2:3x4", "do not agree"),
        ("\n1x2:2x3", "2x1x2:3x2x4", "do not broadcast"),
        ("\n1x2:2x3", "oops", "not a problem"),
        ("\n1x2:2x3", "--batch=absent", "cannot read 'absent'"),
        ("\n1x2:2x3", "--batch=a\0b", "no such file"),
        ("\n1x2:2x3", "--batch=file", "includes itself"),
    ],
)
def test_a_bad_line_is_named_and_the_rest_goes_on(good, bad, cause, read):
    workload = read(f"{good}\n{bad}\n{good.splitlines()[1]}\n")
    ((_, line, text),) = workload.unread
    assert line == 3 and cause in text
    assert list(workload.rows().values()) == [2]


def test_an_open_quote_does_not_swallow_rows_silently(read):
    (remark,) = read('m,n,k,note\n1,2,3,"oops\n4,5,6,\n7,8,9,\n').unread
    assert remark.line == 2 and "up to line 4" in remark.cause
    (remark,) = read('m,n,note,k\n1,2,"oops,3\n4,5,up,6\n').unread
    assert remark.line == 2 and "up to line 3" in remark.cause


LT, VERBOSE = "hipblaslt-bench -r h ", "onednn_verbose,v1,primitive,exec,gpu,matmul,x,undef,"
WEIGHTS = VERBOSE + "src:f16::blocked:ab::f0 wei:u4::blocked:ba::f0 dst:f16::blocked:ab::f0,{},,1x256:256x8,0.1"


@pytest.mark.parametrize(
    ("text", "features", "left"),
    [
        (LT + "--c_type f32_r --beta 0.000000", "", ""),
        (LT + "--c_type f32_r --beta 1 --scaleC", "c:f32", "scaleC"),
        (LT + "--bias_vector --bias_type f32_r --activation_type gelu", "bias:m:f32 gelu_tanh", ""),
        (LT + "--activation_type clamp --scaleD 1", "max:f32:scalar min:f32:scalar mul:f32:scalar", ""),
        (LT + "--activation_type gelu --gradient --bias_vector", "", "a gradient the activation 'gelu'"),
        (LT + "--scaleA v --scaleB s --amaxD --scaleD", "a:row b:tensor d:tensor amax", "reciprocal"),
        (LT + "--scaleAlpha_vector --swizzleA --batch_count 2", "a:row batch", "a swizzled A"),
        (LT + "--a_type f4_r --b_type bf6_r --scaleA 3 --scaleB 1001", "a:mx b:mx", "swizzled scales"),
        (LT + "--scaleA 6", "", "mode '6'"),
        (LT + "--grouped_gemm", "", "one launch"),
        ("rocblas-bench -f gemm_batched -r c --transposeB C", "conjugate:b pointers", ""),
        ("ScaledGemmTunableOp_Float8_e5m2_Float8_e5m2_Half_TN,tn_1_2_3_rw_0_bias_Half", "bias:m a:tensor b:tensor", ""),
        ("M,N,K,q_dtype_w,bpreshuffle\n1,2,3,torch.int8,True", "a:row b:row", "shuffled weights"),
        ('m,n,k,a,b,scales,activation\n1,2,3,f16,u4,"none,1x32:f16:u8",SiLU', "b:1x32:f16:zero:u8 silu", ""),
        ("m,n,k,dtype,activation\n1,2,3,mxfp4,swiglu", "a:mx b:mx", "'swiglu'"),
        ("--attr-post-ops=sum:2+relu:0.5+swish:1+clip:-1:1e+02 1x2:2x3", "leaky_relu:0.5 silu clip:-1:100", ""),
        (
            "--attr-post-ops=gelu_erf+sum+add:bf16:per_oc+pow:1:3+abs 1x2:2x3",
            "gelu sum:f32:mn:1:0 add:bf16:n",
            "pow:1:3+abs",
        ),
        ("--bia-dt=f32 --bia_mask=3 --attr-dropout=0.5 1x2:2x3", "add:f32:mn", "dropout"),
        (
            "--dt=u8:s8:u8 --attr-scales=src:common:1+wei:per_oc+dst:common:2 --attr-zero-points=dst:common:1 1x2:2x3",
            "a:tensor b:row d:tensor:zero:i32",
            "",
        ),
        ("--dt=f4_e2m1:f4_e2m1:f32 --attr-scales=src:per_tensor:f8_e4m3:1x16 1x32:32x3", "", "no e4m3 scales"),
        ("2x3x4x5:2x3x5x6", "batch", ""),
        ("2x3x4x5:2x1x5x6", "batch2", ""),
        ("--stag=acbd --wtag=ABdc16d 2x3x4x5:2x3x5x6", "batch2", "the layout 'ABdc16d'"),
        ("--attr-post-ops=add:f32:13 2x3x4x5:2x3x5x6", "add:f32:mn batch2", ""),
        (WEIGHTS.format("attr-scales:wei:3:f16:128x1 attr-zero-points:wei:3:u8:128x1"), "b:1x128:f16:zero:u8:c", ""),
        (WEIGHTS.format("attr-scales:wei:3:f16:128x1 attr-zero-points:wei:0:s8"), "b:1x128:f16:zero:i8:c", "repeat"),
        (
            WEIGHTS.format("attr-post-ops:eltwise_linear:2+binary_mul:f16:1:ab attr-dropout"),
            "linear:2:0 mul:f16:m",
            "drop",
        ),
    ],
)
def test_what_a_line_asks_for_is_read_or_named(text, features, left, read):
    (call,) = read(text).calls
    assert " ".join(call.features) == features
    named = " ".join(call.without) + call.lacks
    assert left in named and bool(left) == bool(named)


def test_strides_that_are_not_dense_are_kept(read):
    (call,) = read(LT + "-m 5 -n 6 -k 7 --lda 8 --ldb 7 --batch_count 2 --stride_a 56 --stride_d 32").calls
    assert call.strides == (("lda", 8), ("d_stride0", 32))


def test_an_included_file_shares_the_options(read, tmp_path):
    (tmp_path / "shapes").write_text("1x2:2x3\n")
    assert rows(read("--dt=f16 --batch=shapes")) == ["1,3,2,1,f16,f16,f16,rrr,1"]


def test_an_endless_line_is_refused():
    with pytest.raises(RequestError, match="line 1: it is longer than the limit"):
        workloads.read(Path("/dev/zero"), Workload())


def test_memory_does_not_grow_with_the_lines(tmp_path):
    def peak(lines):
        path = tmp_path / "log"
        path.write_text("".join(f"{i} rocblas-bench -m {i % 3 + 1}\n{i} rocblas-bench -m x\n" for i in range(lines)))
        tracemalloc.start()
        workload = workloads.read(path, Workload())
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (workload.rows().total(), workload.unread_lines) == (lines, lines)
        return used

    assert peak(1100) * 1.2 > peak(3300)


def test_the_command(cli, tmp_path):
    (path := tmp_path / "shapes.csv").write_text("m,n,k\n1,2,3\n=1+1,2,3\n0,2,3\n")
    status, output, errors = cli("problems", path, "--csv")
    assert (status, output) == (0, "m,n,k,batch,a,b,d,layout,count\n1,2,3,1,bf16,bf16,bf16,rcr,1\n")
    assert "line 3: m is '=1+1'" in errors and "calls with a size of 0: 1" in errors
    report = json.loads(cli("problems", path, "--json")[1])
    assert (len(report["problems"]), report["unread"][0]["line"]) == (1, 3)
    for arguments, cause in [([tmp_path / "none"], "cannot read"), ([path, "--dtype", "f17"], "unknown type")]:
        status, output, errors = cli("problems", *arguments)
        assert (status, output) == (2, "") and cause in errors

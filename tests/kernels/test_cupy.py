import importlib.util
import shutil
import subprocess

import pytest
import torch

import kvpool

DTYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
HAS_CUPY = importlib.util.find_spec("cupy") is not None
on_gpu = pytest.mark.skipif(
    not (HAS_CUPY and torch.cuda.is_available()), reason="needs a GPU and CuPy"
)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_examples_kernel_compiles_for_every_element(example, tmp_path):
    source = example("cupy_scores").source
    # One run of nvcc, with the kernel and its constants renamed for each element.
    path = tmp_path / "scores.cu"
    path.write_text(
        "".join(
            f"#define scores scores{i}\n#define Element Element{i}\n#define kHeads kHeads{i}\n"
            f"#define kDim kDim{i}\n#define kPageSize kPageSize{i}\n{source(dtype)}\n"
            "#undef scores\n#undef Element\n#undef kHeads\n#undef kDim\n#undef kPageSize\n"
            for i, dtype in enumerate(DTYPES)
        )
    )
    subprocess.run(["nvcc", "-arch=sm_80", "-ptx", path.name], cwd=tmp_path, check=True)
    assert path.with_suffix(".ptx").read_text().count(".entry scores") == len(DTYPES)


@pytest.mark.skipif(HAS_CUPY, reason="CuPy is installed")
def test_without_cupy_the_import_names_the_extra():
    with pytest.raises(ModuleNotFoundError, match=r"kvpool\[cupy-cuda13x\]"):
        importlib.import_module("kvpool.integrations.cupy")


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_example_reads_keys_through_a_block_table_on_cuda(example, dtype, capsys):
    example("cupy_scores").main("cuda:0", dtype)
    assert "match torch" in capsys.readouterr().out


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_cuda_view_of_an_engines_strided_pool_writes_through(dtype):
    from kvpool.integrations.cupy import stream, view

    stacked = torch.zeros(3, 2, 4, 2, 8, device="cuda:0").to(dtype)
    spec = kvpool.KVSpec(1, 2, 8, dtype=dtype)
    kv = kvpool.KVPool.over(kvpool.Ledger(strict=False), spec, [stacked], page_size=4)
    with stream(kv.device):
        view(kv.values(0))[2, 3, 1, 7] = 1
    assert stacked.cpu().double().nonzero().tolist() == [[2, 1, 3, 1, 7]]


@on_gpu
def test_cupy_queues_behind_torchs_side_cuda_stream():
    from kvpool.integrations.cupy import stream, view

    numbers = torch.zeros(4, device="cuda:0")
    array = view(numbers)
    array *= 2  # compiling would outlast the delay below
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), stream("cuda:0") as current:
        assert current.ptr == torch.cuda.current_stream().cuda_stream
        torch.cuda._sleep(100_000_000)
        numbers.fill_(3)
        array *= 2
        assert numbers.tolist() == [6] * 4
    with pytest.raises(ValueError, match="must be on a GPU"):
        view(numbers.cpu())

"""The sampler on real GPUs. Needs no download, diffusers or av."""

import threading

import pytest
import torch
from reference_cases import CASES, OUTPUTS, TINY_CASES, bound, case_arguments
from seeded_models import relative_error, seeded_model

from hiar_core import SamplerConfig, sample, stream
from hiar_core.base.devices import default_dtype, find_device, free_memory
from hiar_core.bench.subjects import seeded_text, seeded_transformer
from hiar_core.memory.estimate import estimate
from hiar_core.memory.workload import Workload
from hiar_core.placement import DeviceAssignment, Placement
from hiar_core.wan.attention import KERNELS, present_kernels, works
from hiar_core.wan.fp8 import quantise, why_no_fp8
from hiar_core.wan.transformer import Architecture

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    return find_device("cuda")


@pytest.fixture
def half_model(gpu):
    return seeded_model(dtype=default_dtype(gpu)).to(gpu)


@pytest.fixture(scope="module")
def wide_model(gpu):
    return seeded_transformer(Architecture(layers=4), gpu, default_dtype(gpu))


@pytest.mark.parametrize("name", TINY_CASES)
def test_each_reference_case_matches_in_float32(name, gpu):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = sample(seeded_model().to(gpu), **case_arguments(name))
    assert relative_error(ours, OUTPUTS[name]) < bound(name)


@pytest.mark.slow
def test_the_full_size_model_matches_in_16_bits(gpu):
    model = seeded_model(CASES["hiar_full_size"]["model"], dtype=default_dtype(gpu)).to(gpu)
    ours = sample(model, **case_arguments("hiar_full_size"))
    assert relative_error(ours, OUTPUTS["hiar_full_size"]) < 2e-2


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_each_kernel_present_works_on_views_of_the_cache(kernel, half_model, gpu):
    if kernel not in present_kernels(gpu, half_model.dtype):
        pytest.skip(f"no {kernel.name} here")
    assert works(kernel, gpu, half_model.dtype, 128)
    ours = sample(half_model, **case_arguments("hiar"), attention=kernel.name)
    assert relative_error(ours, OUTPUTS["hiar"]) < (0.15 if kernel.lossy else 2e-2)


def test_compiled_layers_match_and_do_not_fall_back(half_model, caplog):
    pytest.importorskip("triton")
    ours = sample(half_model, **case_arguments("hiar"), compile=True)
    assert relative_error(ours, OUTPUTS["hiar"]) < 2e-2
    assert "Compilation failed" not in caplog.text


def test_fp8_linears_stay_near_the_reference(half_model, gpu):
    if reason := why_no_fp8(gpu, half_model.dtype):
        pytest.skip(reason)
    quantise(half_model)
    assert relative_error(sample(half_model, **case_arguments("hiar")), OUTPUTS["hiar"]) < 0.15


@pytest.mark.parametrize("context", ["matched", "clean"])
def test_offload_with_prefetch_changes_no_bit_at_full_resolution(context, wide_model):
    config = SamplerConfig(context=context, window_frames=9)
    arguments = {
        "text": seeded_text(wide_model.architecture),
        "shape": (18, 60, 104),
        "config": config,
    }
    expected = sample(wide_model, **arguments, offload=False)
    assert torch.equal(sample(wide_model, **arguments, offload=True), expected)


def test_a_pass_never_waits_for_the_device(half_model):
    half_model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    half_model.register_forward_hook(
        lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True
    )
    assert relative_error(sample(half_model, **case_arguments("hiar")), OUTPUTS["hiar"]) < 2e-2


@pytest.mark.parametrize(
    ("order", "host_layers"), [("step_first", 0), ("block_first", 0), ("block_first", 3)]
)
def test_the_planned_peak_is_within_a_tenth_and_all_of_it_is_given_back(
    order, host_layers, wide_model, gpu
):
    work = Workload(
        architecture=wide_model.architecture,
        dtype=wide_model.dtype,
        config=SamplerConfig(),
        shape=(24, 60, 104),
    )
    text, plan = seeded_text(work.architecture), estimate(work, order, 4, host_layers)
    placement = Placement([DeviceAssignment(0, gpu, work.config.stages, plan)], 0)
    sample(wide_model, text, shape=(6, 60, 104))  # libraries' workspaces
    before = torch.cuda.memory_allocated(gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    sample(wide_model, text, shape=work.shape, placement=placement)
    assert plan.device_bytes == pytest.approx(
        torch.cuda.max_memory_allocated(gpu) - before, rel=0.1
    )
    assert torch.cuda.memory_allocated(gpu) == before


def test_a_pipeline_over_every_gpu_and_the_cpu_matches(gpu):
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    model, case = seeded_model(), case_arguments("hiar_continuation")
    work = Workload(
        architecture=model.architecture,
        dtype=model.dtype,
        config=case["config"],
        shape=case["shape"],
    )
    devices = [torch.device(name) for name in [*gpus, "cpu", *gpus, "cpu"][:4]]
    plan, threads = estimate(work, "block_first", 1), threading.active_count()
    shares = [
        DeviceAssignment(i, device, [range(i, i + 1)], plan) for i, device in enumerate(devices)
    ]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = torch.cat(list(stream(model, **case, placement=Placement(shares, 3))), 2)
    assert relative_error(ours, OUTPUTS["hiar_continuation"]) < 1e-4
    assert threading.active_count() == threads


def test_threads_share_the_fastest_kernel_s_settings(half_model, gpu):
    ours = sample(half_model, **case_arguments("hiar"), devices=[gpu] * 4)
    assert relative_error(ours, OUTPUTS["hiar"]) < 2e-2


def test_an_offloaded_run_s_pinned_memory_counts_as_free_afterwards(wide_model):
    pytest.importorskip("psutil")
    text, host = seeded_text(wide_model.architecture), torch.device("cpu")
    sample(wide_model, text, shape=(6, 60, 104))  # libraries' own host memory
    before = free_memory(host)
    sample(wide_model, text, shape=(21, 60, 104), order="block_first", offload=True)  # 3.2 GB
    assert free_memory(host) > before - 1e9

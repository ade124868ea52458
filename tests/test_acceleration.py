"""Compilation, optional kernels and FP8: each gives the eager result or steps aside."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference_cases import OUTPUTS, case_arguments
from seeded_models import relative_error, seeded_model, small_model, small_text
from torch._dynamo.testing import CompileCounter
from torch.nn.attention import SDPBackend

from hiar_core import SamplerConfig, Timeline, sample, stream
from hiar_core.wan import attention, tiled_attention
from hiar_core.wan.attention import SDPA, Kernel, choose_kernel, prioritised
from hiar_core.wan.fp8 import quantise

MODEL, TEXT, CPU = small_model(), small_text(), torch.device("cpu")


@pytest.fixture
def backend(monkeypatch):
    """Sets the backend that our calls of torch.compile get."""
    real = torch.compile
    torch._dynamo.reset()
    yield lambda **chosen: monkeypatch.setattr(
        torch, "compile", lambda f, **k: real(f, **k, **chosen)
    )
    torch._dynamo.reset()


@pytest.mark.parametrize("devices", [1, 2])
def test_all_is_compiled_at_warm_up_without_a_graph_break(backend, devices):
    counter = CompileCounter()
    backend(backend=counter, fullgraph=True)
    timeline = Timeline(TEXT).at(3, small_text(1)[:, :2])
    arguments = {
        "shape": (30, 2, 4),
        "config": SamplerConfig(window_frames=9),
        "prefix": torch.ones(1, 16, 7, 2, 4),
    }
    blocks = stream(MODEL, timeline, **arguments, compile=True, devices=["cpu"] * devices)
    assert counter.frame_count == 4 * devices  # two functions, for one block and for a fused pair
    ours = torch.cat(list(blocks), 2)
    assert counter.frame_count == 4 * devices
    assert relative_error(ours, sample(MODEL, timeline, **arguments)) < 1e-5


def broken(graph, inputs):
    raise RuntimeError("no compiler here")


def wrong(graph, inputs):
    return lambda *arguments: [2 * output for output in graph(*arguments)]


@pytest.mark.parametrize(("compiler", "message"), [(broken, "no compiler here"), (wrong, "off by")])
def test_a_failed_or_wrong_compilation_falls_back_with_a_message(
    backend, caplog, compiler, message
):
    backend(backend=compiler)
    ours = sample(MODEL, TEXT, shape=(6, 2, 2), compile=True)
    assert torch.equal(ours, sample(MODEL, TEXT, shape=(6, 2, 2)))
    assert message in caplog.text


def test_a_kernel_that_fails_or_is_wrong_is_passed_over_and_lossy_ones_are_opt_in(
    monkeypatch, caplog
):
    kernels = [
        Kernel("rough", lambda *qkv: 1.05 * SDPA.run(*qkv), lossy=True),
        Kernel("crashing", lambda *qkv: 1 / 0),
        Kernel("inexact", lambda *qkv: 1.05 * SDPA.run(*qkv)),
        Kernel("good", lambda *qkv: SDPA.run(*qkv)),
    ]
    monkeypatch.setattr(attention, "present_kernels", lambda *_: [*kernels, SDPA])
    chosen = [
        choose_kernel(name, CPU, torch.float32, 16).name for name in ("auto", "8bit", "crashing")
    ]
    assert chosen == ["good", "rough", "good"]
    assert [record.args[0] for record in caplog.records] == ["crashing", "inexact"]


def test_overlapping_passes_leave_the_process_s_attention_settings_as_they_were():
    def state():
        return torch.backends.cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()

    kernel, before = Kernel("flash", backend=SDPBackend.FLASH_ATTENTION), state()
    first, second = prioritised(kernel), prioritised(kernel)
    first.__enter__()
    during = state()
    with ThreadPoolExecutor(1) as other:
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert state() == during != before
        other.submit(second.__exit__, None, None, None).result()
    assert state() == before


def test_a_pipeline_runs_on_a_kernel_that_changes_those_settings(monkeypatch):
    flash = Kernel("flash", backend=SDPBackend.FLASH_ATTENTION)
    monkeypatch.setattr(attention, "present_kernels", lambda *_: [flash])
    ours = sample(MODEL, TEXT, shape=(60, 2, 2), devices=["cpu"] * 4)
    assert torch.equal(ours, sample(MODEL, TEXT, shape=(60, 2, 2)))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_every_self_attention_goes_through_the_chosen_kernel(bidirectional, monkeypatch):
    calls = []
    counting = Kernel("counting", lambda *qkv: calls.append(1) or SDPA.run(*qkv))
    monkeypatch.setattr(attention, "present_kernels", lambda *_: [counting])
    config = SamplerConfig(bidirectional=bidirectional, context="clean")
    blocks = stream(MODEL, TEXT, shape=(3, 2, 2), config=config)
    calls.clear()
    list(blocks)
    assert len(calls) == config.steps * MODEL.architecture.layers


@given(
    queries=st.integers(1, 70),
    keys=st.integers(1, 200),
    sharpness=st.sampled_from([0.1, 1, 4, 100]),
    seed=st.integers(0, 99),
)
def test_tiled_attention_is_within_bfloat16_rounding_however_large_the_scores(
    queries, keys, sharpness, seed
):
    drawn = torch.randn(3, 2, 2, 200, 128, generator=torch.Generator().manual_seed(seed))
    q, k, v = drawn.bfloat16().transpose(2, 3)
    q, k, v = q[:, :queries] * sharpness, k[:, :keys], v[:, :keys]
    with patch.multiple(tiled_attention, QUERY_TILE=32, KEY_TILE=48):
        ours = tiled_attention.tiled_attention(q, k, v)
    assert relative_error(ours.float(), SDPA.run(q.float(), k.float(), v.float())) < 2**-7


def test_fp8_linears_stay_near_the_reference(monkeypatch):
    quant_api = pytest.importorskip("torchao.quantization.quant_api")
    # torchao asks for a GPU, though torch has a slow CPU kernel with the same arithmetic.
    monkeypatch.setattr(quant_api, "_check_hardware_support", lambda *_: None)
    model = seeded_model(dtype=torch.bfloat16)
    quantise(model)
    ours = sample(model, **case_arguments("hiar") | {"shape": (6, 4, 6)})
    assert 2e-2 < relative_error(ours, OUTPUTS["hiar"][:, :, :6]) < 0.15

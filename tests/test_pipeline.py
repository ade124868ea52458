import gc
import threading
import time
import weakref
from dataclasses import replace

import pytest
import torch
from reference_cases import CASES, OUTPUTS, TINY_CASES, bound, case_arguments, tiny_model
from seeded_models import relative_error, small_model, small_text
from torch._subclasses import FakeTensorMode

from hiar_core import SamplerConfig, Timeline, sample, stream
from hiar_core.flow import seeded_noise
from hiar_core.memory.estimate import estimate
from hiar_core.memory.workload import Workload
from hiar_core.placement import DeviceAssignment, Placement
from hiar_core.runtime import run, worker
from hiar_core.runtime.sampler import _copy_to
from hiar_core.sampling.kv_storage import KVStorage

MODEL, TEXT = small_model(), small_text()


@pytest.fixture
def live_rings(monkeypatch):
    """Checks after the test that no thread and no cache is left."""
    threads, alive, make = threading.active_count(), weakref.WeakSet(), KVStorage.__init__
    monkeypatch.setattr(KVStorage, "__init__", lambda r, *a: (alive.add(r), make(r, *a))[1])
    yield alive
    gc.collect()
    assert (threading.active_count(), len(alive)) == (threads, 0)


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("name", [n for n in TINY_CASES if CASES[n]["context"] != "clean"])
def test_any_number_of_devices_matches_the_official_code(name, devices):
    ours = sample(tiny_model(), **case_arguments(name), devices=["cpu"] * devices)
    assert relative_error(ours, OUTPUTS[name]) < bound(name)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"fuse": False}])
def test_a_pipeline_gives_the_bits_of_one_device_under_inference_mode(options, live_rings):
    arguments = {"shape": (26, 2, 4), "prefix": torch.ones(1, 16, 1, 2, 4), **options}
    with torch.inference_mode():
        ours = sample(MODEL, TEXT, devices=["cpu"] * 4, **arguments)
    assert torch.equal(ours, sample(MODEL, TEXT, **arguments))


def test_the_cells_of_an_anti_diagonal_run_at_the_same_time():
    together, met = threading.Barrier(4, timeout=30), []

    def on_step(event):
        if event.block + event.step == 4:
            met.append((together.wait() >= 0, event.device_index, event.step))

    sample(MODEL, TEXT, shape=(24, 2, 2), devices=["cpu"] * 4, on_step=on_step)
    assert sorted(met) == [(True, step, step) for step in range(4)]


def test_an_idle_consumer_holds_the_pipeline_back_and_closing_ends_it(live_rings):
    events = []
    blocks = stream(MODEL, TEXT, shape=(None, 2, 2), devices=["cpu"] * 4, on_step=events.append)
    next(blocks)
    time.sleep(0.5)
    assert max(event.block for event in events) <= 4 * 3
    blocks.close()


class Interrupt(BaseException):
    """As the host's is."""


@pytest.mark.parametrize("kind", [RuntimeError, Interrupt])
@pytest.mark.parametrize("step", range(4))
def test_a_failure_in_any_stage_ends_the_run_with_that_error(step, kind, live_rings):
    def on_step(event):
        if (event.block, event.step) == (20, step):
            raise kind("the original")

    blocks = []
    with pytest.raises(kind, match="the original"):
        for block in stream(MODEL, TEXT, shape=(None, 2, 2), devices=["cpu"] * 4, on_step=on_step):
            blocks.append(block)
    assert torch.equal(torch.cat(blocks, 2), sample(MODEL, TEXT, shape=(3 * len(blocks), 2, 2)))


def test_step_first_order_has_one_cache_alive_at_a_time(live_rings):
    counts = set()
    config = SamplerConfig(clean_blocks=1)
    arguments = {"shape": (12, 2, 2), "config": config, "order": "step_first"}
    sample(MODEL, TEXT, **arguments, on_step=lambda _: counts.add(len(live_rings)))
    assert counts == {1}


@pytest.mark.parametrize("host_layers", [0, 1])
def test_no_tensor_is_on_the_wrong_device(host_layers, monkeypatch):
    """Fake tensors refuse to mix devices as real ones do. They have no values to check."""
    monkeypatch.setattr(worker, "_check_finite", lambda *_: None)
    config = SamplerConfig(window_frames=6, clean_blocks=1, guidance=2, prefix_context="noised")
    work = Workload(
        architecture=MODEL.architecture, dtype=torch.float32, config=config, shape=(15, 2, 2)
    )
    prefix, timeline = torch.ones(1, 16, 1, 2, 2), Timeline(TEXT).at(2, small_text(1))
    job = run.Run(work=work, timeline=timeline, noise=seeded_noise(0), prefix=prefix, negative=TEXT)
    monkeypatch.setattr(run.Run, "_check_text", lambda *_: None)
    plan, seen = replace(estimate(work, "block_first", 2), host_layers=host_layers), set()
    devices = [torch.device("meta"), torch.device("cpu")]
    models = [_copy_to(MODEL, device) for device in devices]
    with FakeTensorMode(allow_non_fake_inputs=True):
        blocks = job.blocks()
        for slot, model in enumerate(models):
            share = DeviceAssignment(
                slot, model.device, config.stages[2 * slot : 2 * slot + 2], plan
            )
            blocks = worker.Worker(
                job, model, share, lambda c: seen.add((c.device_index, c.estimate.device))
            )(blocks)
        assert [block.latents.device.type for block in blocks] == ["cpu"] * 5
    assert seen == set(enumerate(devices))
    assert MODEL.device.type == "cpu"


def test_blocks_that_wait_for_the_decoder_outlive_a_cancel_and_the_cache_does_not(live_rings):
    def on_step(event):
        if (event.block, event.step) == (3, 3):
            raise Interrupt

    config, blocks = SamplerConfig(), []
    work = Workload(
        architecture=MODEL.architecture, dtype=MODEL.dtype, config=config, shape=(15, 2, 2)
    )
    share = DeviceAssignment(
        0, MODEL.device, config.stages, estimate(work, "step_first", 4, decode_last=True)
    )
    with pytest.raises(Interrupt):
        for block in stream(
            MODEL, TEXT, shape=work.shape, placement=Placement([share], 0), on_step=on_step
        ):
            blocks.append(block)
            assert not live_rings
    assert torch.equal(torch.cat(blocks, 2), sample(MODEL, TEXT, shape=(9, 2, 2)))

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from training_runs import journal, same_weights, weights

from hiar_core.train import losses
from hiar_core.train.store import Store

KILLED_IN_SECOND_SAVE = """
import os, sys
import torch.distributed.checkpoint as dcp
from hiar_core.train.__main__ import main

finish, saves = dcp.FileSystemWriter.finish, []
def die(*arguments, **options):
    saves.append(1)
    return os._exit(9) if len(saves) == 2 else finish(*arguments, **options)
dcp.FileSystemWriter.finish = die
main(sys.argv[1:])
"""


def at_call(monkeypatch, number, action):
    """Pass the critic's loss through `action` the `number`th time that it is computed."""
    calls, flow_matching = [], losses.flow_matching

    def patched(*arguments):
        calls.append(flow_matching(*arguments))
        return action(calls[-1]) if len(calls) == number else calls[-1]

    monkeypatch.setattr(losses, "flow_matching", patched)


def saved_steps(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "options", ["--ema-start 6", "--ema-start 2 --precision bfloat16", "--lora-rank 2"]
)
def test_ten_steps_equal_five_and_a_resume_bit_for_bit(train, options):
    unbroken = train(f"distill --steps 10 {options}", out="unbroken")
    train(f"distill --steps 5 {options}")
    resumed = train(f"distill --steps 10 {options}")
    assert same_weights(unbroken, resumed)
    assert journal(unbroken) == journal(resumed)


def test_sigterm_saves_first_and_the_run_goes_on_from_there(train, tmp_path, monkeypatch):
    unbroken, handler = train("distill --steps 3", out="unbroken"), signal.getsignal(signal.SIGTERM)
    at_call(monkeypatch, 2, lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
    with pytest.raises(InterruptedError, match="saved at step 2"):
        train("distill --steps 3")
    assert saved_steps(tmp_path / "run") == ["000002"]
    assert signal.getsignal(signal.SIGTERM) == handler
    assert same_weights(unbroken, train("distill --steps 3"))


@pytest.mark.slow
def test_a_run_killed_during_a_save_resumes_from_the_one_before(train, recipe, tmp_path):
    options = ["--steps", "6", "--save-every", "2"]
    arguments = ["distill", recipe, *options, "--out", tmp_path / "run"]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_SECOND_SAVE, *arguments]).returncode == 9
    assert saved_steps(tmp_path / "run") == ["000002", "partial"]
    resumed, unbroken = train("distill", *options), train("distill", *options, out="unbroken")
    assert same_weights(unbroken, resumed)
    assert journal(unbroken) == journal(resumed)
    assert saved_steps(resumed) == ["000004", "000006"]


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: x + (x - x.detach()).sqrt()])
def test_a_non_finite_loss_or_gradient_stops_the_run_and_harms_nothing(train, monkeypatch, spoil):
    unbroken = train("distill --steps 3", out="unbroken")
    at_call(monkeypatch, 3, spoil)
    with pytest.raises(FloatingPointError, match=r"critic's .* not finite at step 3"):
        train("distill --steps 3 --save-every 1")
    assert same_weights(unbroken, train("distill --steps 3"))


def test_another_runs_folder_is_refused_and_left_alone(train):
    out = train("distill")
    before = (out / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match=r"another run \(lora_rank was 0 and is now 2"):
        train("distill --lora-rank 2")
    with pytest.raises(ValueError, match="command was 'distill' and is now 'finetune'"):
        train("finetune")
    with pytest.raises(ValueError, match="already at step 2"):
        train("distill --steps 1")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(ValueError, match="exists, with no checkpoint"):
        train("distill")
    assert (out / "model.safetensors").read_bytes() == before


def test_a_damaged_or_newer_checkpoint_is_named_and_no_code_in_it_runs(train, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = train("distill") / "checkpoints" / "000002"
    next(folder.glob("*.distcp")).write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"can't load .*000002"):
        train("distill --steps 3")
    (folder / ".metadata").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match="has no place in a checkpoint"):
        train("distill --steps 3")
    assert not (tmp_path / "ran").exists()
    (folder / "run.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="newer version"):
        train("distill --steps 3")


def assert_close_runs(one, other):
    for a, b in zip(journal(one), journal(other), strict=True):
        assert a == pytest.approx(b, rel=1e-3)
    # Adam turns rounding in a gradient near zero into a whole step, so compare the bulk.
    ours, theirs = (torch.cat([w.flatten() for w in weights(x).values()]) for x in (one, other))
    assert (ours - theirs).abs().mean() < 1e-6


@pytest.mark.slow
def test_two_ranks_equal_one_with_accumulation_and_each_resumes_the_other(train, recipe, tmp_path):
    full = "distill --micro-batch 1 --monitor.every 4 --monitor.prompts red --steps"
    lora = "finetune --causal --micro-batch 1 --lora-rank 2"
    train(f"{full} 2", out="from one")
    lines = {
        "two": [f"{full} 4"],
        "resumed": [f"{full} 2", f"{full} 4"],
        "from one": [f"{full} 4"],
        "from two": [f"{full} 2"],
        "lora two": [lora],
        "solved two": ["trajectories --count 260 --micro-batch 64"],
    }
    commands = [
        [line.split()[0], str(recipe), *line.split()[1:], "--out", str(tmp_path / out)]
        for out in lines
        for line in lines[out]
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("training_runs.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(script.parent.parent), prepend=os.pathsep)
        subprocess.run([*torchrun, *local, script, json.dumps(commands)], check=True, timeout=900)

    one = train(f"{full} 4", out="one")
    for out in (tmp_path / "two", tmp_path / "from one", train(f"{full} 4", out="from two")):
        assert_close_runs(one, out)
    assert same_weights(tmp_path / "two", tmp_path / "resumed")
    assert_close_runs(train(lora, out="lora one"), tmp_path / "lora two")
    alone, shared = Store(train(lines["solved two"][0])), Store(tmp_path / "solved two")
    for row in (0, 259):
        torch.testing.assert_close(alone[row].latents, shared[row].latents)

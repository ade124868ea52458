import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from seeded_models import small_model, small_text

from hiar_core import SamplerConfig
from hiar_core.flow import seeded_noise
from hiar_core.sampling.kv_cache import block_causal
from hiar_core.train import losses
from hiar_core.train.draws import Draws
from hiar_core.train.groups import Optimizer
from hiar_core.train.learner import Learner
from hiar_core.train.networks import guided_velocity, velocity
from hiar_core.wan.transformer import full_attention

CLIPS, NOISE = (seeded_noise(seed)(0, 0, (2, 16, 4, 2, 2)).double() for seed in (0, 9))
LEVELS = torch.tensor([[300.0], [800.0]]).expand(2, 4)
TEXT = small_text(batch=2)


def dmd_gradient(teacher, critic, skip=0):
    clips = CLIPS.clone().requires_grad_()
    losses.distribution_matching(clips, NOISE, LEVELS, teacher, critic, skip).backward()
    return clips.grad


def test_a_critic_equal_to_the_guided_teacher_gives_no_gradient():
    model, negative = small_model().double(), small_text(1)[:, :2]

    def critic(x, t):
        prompted = model(x, t, TEXT)
        return prompted + 3 * (prompted - model(x, t, negative.expand(2, -1, -1)))

    assert dmd_gradient(guided_velocity(model, TEXT, negative, 4), critic).abs().max() < 1e-15


@pytest.mark.parametrize("skip", [0, 2])
def test_the_gradient_is_the_normalised_difference_of_the_estimates(skip):
    s = losses.by_frame(LEVELS).double() / 1000
    noisy = (1 - s) * CLIPS + s * NOISE
    real, fake = noisy - s * noisy.sin(), noisy - s * noisy.cos()
    expected = (fake - real) / (CLIPS - real).abs().mean((1, 2, 3, 4), keepdim=True)
    expected[:, :, :skip] = 0
    found = dmd_gradient(lambda x, t: x.sin(), lambda x, t: x.cos(), skip)
    torch.testing.assert_close(found * CLIPS[:, :, skip:].numel(), expected)


def test_a_clip_that_the_teacher_predicts_exactly_has_a_finite_loss():
    zeros = torch.zeros_like(CLIPS)
    assert losses.distribution_matching(zeros, zeros, LEVELS, *[lambda x, t: x] * 2) == 0


def test_clean_frames_are_left_out_of_the_regression_even_when_all_are_clean():
    levels = torch.tensor([[0.0, 0, 500, 500], [0, 0, 0, 0]])
    loss = losses.ode_regression(lambda x, t: 2 * x, CLIPS, levels, NOISE)
    torch.testing.assert_close(loss, NOISE[0, :, 2:].square().mean() / 2)


def test_the_forward_kl_target_is_the_chord_over_the_saved_levels():
    later = CLIPS - 0.04 * NOISE
    assert losses.forward_kl(lambda x, t: NOISE, CLIPS, LEVELS, later, LEVELS - 40) < 1e-12


@pytest.mark.parametrize("causal", [False, True])
def test_the_last_block_changes_the_first_only_under_bidirectional_attention(causal):
    attend = block_causal(SamplerConfig(block_frames=2)) if causal else full_attention
    student = velocity(small_model().double(), TEXT, attend)
    changed = torch.cat([CLIPS[:, :, :2], NOISE[:, :, 2:]], 2)
    assert torch.equal(*(student(x, LEVELS)[:, :, :2] for x in (CLIPS, changed))) == causal


def test_bell_weights_average_one_over_the_grid_and_vanish_at_pure_noise():
    weights = losses.bell_weights(losses.shifted(torch.arange(1, 1001), 5), 5)
    assert float(weights.mean()) == pytest.approx(1)
    assert weights[-1] == 0


def draws(samples, update=0, batch=4):
    return Draws(0, "student", update, batch, samples, torch.device("cpu"))


@given(split=st.integers(1, 3), update=st.integers(0, 10**6))
def test_draws_do_not_depend_on_how_the_batch_is_split(split, update):
    whole, *parts = (draws(r, update) for r in (range(4), range(split), range(split, 4)))
    assert torch.equal(whole.normal("x", 5), torch.cat([p.normal("x", 5) for p in parts]))
    assert whole.rows("data", 7) == [row for part in parts for row in part.rows("data", 7)]
    assert whole.shared("exit", 99) == parts[1].shared("exit", 99)


def test_two_ranks_get_disjoint_data_and_their_own_noise_and_levels():
    a, b = draws(range(4), batch=8), draws(range(4, 8), batch=8)
    assert sorted(a.rows("data", 8) + b.rows("data", 8)) == list(range(8))
    assert not torch.isin(a.normal("x", 5), b.normal("x", 5)).any()
    assert len({*a.integers("t", 10**6).tolist(), *b.integers("t", 10**6).tolist()}) == 8


def test_each_epoch_is_shuffled_anew():
    first, second = (draws(range(8), update, batch=8).rows("data", 8) for update in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second)


def test_the_average_starts_from_the_current_weights():
    model = small_model().requires_grad_()
    learner = Learner("student", model, Optimizer(lr=0.1), ema=0.75, ema_start=2)
    weight, history = model.head.modulation, []
    for step in range(4):
        learner.backward(weight.sum())
        learner.update(step, 4)
        history.append(weight.detach().clone())
    expected = 0.75 * history[2] + 0.25 * history[3]
    torch.testing.assert_close(learner.average["head.modulation"], expected)


def test_updates_too_small_for_bfloat16_add_up_in_the_masters():
    model = small_model().requires_grad_()
    model.compute_dtype, before = torch.bfloat16, model.head.modulation.detach().clone()
    learner = Learner("student", model, Optimizer(lr=1e-6, weight_decay=0))
    for step in range(10):
        learner.backward(sum(weight.sum() for weight in model.parameters()))
        learner.update(step, 10)
    master = learner.masters["head.modulation"].detach()
    torch.testing.assert_close(master, before - 1e-5, rtol=0, atol=1e-6)
    assert torch.equal(model.head.modulation, master.bfloat16())


def test_the_learning_rate_warms_up_and_decays():
    schedule = Optimizer(lr=1, warmup=3, decay="cosine")
    rates = [schedule.lr_at(step, 100) for step in (0, 3, 50, 99)]
    assert rates == pytest.approx([0.25, 1, 0.5, 0], abs=0.003)

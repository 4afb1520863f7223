import re

import pytest
import torch

from examples import grpo


def test_it_runs_and_reports_its_rewards(capsys):
    grpo.main(["--steps", "2", "--seed", "0"])
    rewards = re.findall(r"^  (?:before|after) +([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    assert [0.05 < float(reward) < 0.3 for reward in rewards] == [True, True]  # random tokens earn 1/9


@pytest.mark.slow
def test_the_reward_rises_above_what_ignoring_the_prompt_can_earn(capsys):
    grpo.main(["--steps", "70", "--seed", "0"])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"^  (?:before|after) +([\d.]+)$", output, re.MULTILINE))
    # Random tokens earn 1/9, and random digits 1/4. The standard error of either figure is about 0.01.
    assert before < 0.2
    assert after > 0.35
    assert re.findall(r"^step +(\d+)", output, re.MULTILINE) == ["20", "40", "60", "70"]


def test_the_answer_is_the_digits_of_the_prompt_in_order():
    for prompt, answer in zip(*grpo.new_problems(100, torch.device("cpu")), strict=True):
        assert len(prompt) == grpo.PROMPT_LENGTH
        assert re.sub("[a-z]", "", grpo.text(prompt)) == grpo.text(answer) + "="


def test_the_reward_is_the_share_of_tokens_in_their_right_place():
    completions = torch.tensor([[1, 2, 3], [3, 2, 1], [2, 3, 1]])
    assert grpo.reward(completions, torch.tensor([[1, 2, 3]] * 3)).tolist() == pytest.approx([1, 1 / 3, 0])


def test_advantages_are_normalised_within_each_group():
    # The means are 1/4, 5 and 1, and the standard deviations 1/2, 2 and 0.
    rewards = torch.tensor([[1.0, 0, 0, 0], [6, 6, 2, 6], [1, 1, 1, 1]])
    expected = torch.tensor([[1.5, -0.5, -0.5, -0.5], [0.5, 0.5, -1.5, 0.5], [0, 0, 0, 0]])
    torch.testing.assert_close(grpo.group_advantages(rewards), expected, atol=1e-3, rtol=0)


def test_the_loss_clips_only_ratios_that_moved_far_in_the_advantages_direction():
    sampling_logprobs = torch.tensor([[0.2, 0.4, 0.6], [0.1, 0.3, 0.5]]).log()
    logprobs = (sampling_logprobs + torch.tensor([0.5, 1.1, 1.5]).log()).requires_grad_()
    loss = grpo.clipped_loss(logprobs, sampling_logprobs, torch.tensor([2.0, -1.0]))
    loss.backward()
    assert loss.item() == pytest.approx(-(2 * (0.5 + 1.1 + 1.2) - (0.8 + 1.1 + 1.5)) / 6, abs=1e-6)
    torch.testing.assert_close(logprobs.grad, torch.tensor([[-1.0, -2.2, 0], [0, 1.1, 1.5]]) / 6)


def test_completions_are_scored_by_the_distribution_that_sampled_them(monkeypatch):
    monkeypatch.setattr(grpo, "ALPHABET", grpo.ALPHABET + "?" * 100)  # more than the default top_k
    generate, scores = grpo.shared_prefix_generate, []

    def generate_and_keep_scores(*arguments, **options):
        output = generate(*arguments, **options, return_dict_in_generate=True, output_scores=True)
        scores.extend(output.scores)
        return output.sequences

    monkeypatch.setattr(grpo, "shared_prefix_generate", generate_and_keep_scores)
    model = grpo.new_model()
    prompts, _ = grpo.new_problems(3, model.device)
    sequences = grpo.sample(model, prompts.repeat_interleave(grpo.GROUP_SIZE, 0))
    expected = torch.stack(scores, 1).log_softmax(2).gather(2, sequences[:, grpo.PROMPT_LENGTH :, None]).squeeze(2)
    torch.testing.assert_close(grpo.completion_logprobs(model, sequences), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("flag", "value"), [("--steps", "0"), ("--steps", "many"), ("--seed", "-1")])
def test_a_bad_value_is_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        grpo.main([flag, value])
    assert f"argument {flag}: expected a whole number" in capsys.readouterr().err

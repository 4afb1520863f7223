import re

import pytest

from examples import grpo


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def rewards(output):
    return [float(reward) for reward in re.findall(r"^  (?:before|after) +([\d.]+)$", output, re.MULTILINE)]


def test_it_runs_and_reports_its_rewards(capsys, monkeypatch):
    monkeypatch.setattr(grpo, "TEST_PROMPTS", 200)
    grpo.main(["--steps", "1", "--seed", "0"])
    assert [0.05 < reward < 0.3 for reward in rewards(capsys.readouterr().out)] == [True, True]  # chance earns 0.09


@pytest.mark.slow
def test_the_reward_rises_above_what_ignoring_the_prompt_can_earn(capsys):
    grpo.main(["--steps", "110", "--seed", "0"])
    output = capsys.readouterr().out
    before, after = rewards(output)
    # Random digits earn 1/4. The standard error of either figure is about 0.01.
    assert before < 0.2
    assert after > 0.35
    assert re.findall(r"^step +(\d+)", output, re.MULTILINE) == ["20", "40", "60", "80", "100", "110"]


def test_the_answer_is_the_digits_of_the_prompt_in_order():
    for problem in (grpo.new_problem() for _ in range(100)):
        assert len(problem["prompt"]) == grpo.PROMPT_LENGTH
        assert re.sub("[a-z]", "", problem["prompt"]) == problem["answer"] + "="


def test_the_reward_is_the_share_of_digits_in_their_right_place():
    assert grpo.reward(["123", "321", "231", "1"], ["123"] * 4) == pytest.approx([1, 1 / 3, 0, 1 / 3])


@pytest.mark.parametrize(("flag", "value"), [("--steps", "0"), ("--steps", "many"), ("--seed", "-1")])
def test_a_bad_value_is_refused(flag, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        grpo.main([flag, value])
    assert f"argument {flag}: expected a whole number" in capsys.readouterr().err

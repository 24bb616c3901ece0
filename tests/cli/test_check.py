import pytest

from tests.cli.commands import invoke, reported, script_report

QUICK = ("--skip", "seed,worker")


def statuses(task):
    return {check["check"]: check["status"] for check in task["checks"]}


@pytest.mark.slow
def test_a_users_task_and_policy_in_the_working_directory_may_print(tmp_path):
    report = script_report(tmp_path, "check", "mine:Maze", "size=7", "--policy", "mine:act", "--resume")
    [task] = report["tasks"]
    checks = ["build", "step", "spaces", "seed", "episodes", "worker", "resume"]
    assert statuses(task) == dict.fromkeys(checks, "passed")
    assert "step 7" in task["checks"][4]["detail"]
    assert report["passed"]


def test_a_failure_sets_the_status_and_the_other_tasks_are_still_checked():
    report = reported("check", "tests.faulty:Raises", "tests.faulty:Walk", *QUICK, status=1)
    assert [report["passed"], *(task["passed"] for task in report["tasks"])] == [False, False, True]
    assert list(statuses(report["tasks"][0]).values()) == ["passed", "failed", *["skipped"] * 4]


def test_plain_lines_name_the_cause():
    result = invoke("check", "tests.faulty:Endless", "--max-steps", 30, "--skip", "seed", "--skip", "worker")
    assert result.exit_code == 1
    assert "failed episodes No episode ended within 30 steps" in " ".join(result.stdout.split())
    assert result.stdout.endswith("Failed: tests.faulty:Endless.\n")


@pytest.mark.slow
def test_warnings_fail_only_a_strict_check():
    line = ("check", "tests.testing.flawed:OneArray", *QUICK)
    plain = invoke(*line)
    assert (plain.exit_code, "warning step      aliasing: In what step" in plain.stdout) == (0, True)
    [task] = reported(*line, "--strict", status=1)["tasks"]
    assert statuses(task)["step"] == "failed"
    assert task["warnings"] == task["checks"][1]["warnings"] != []


def test_the_time_limit():
    result = invoke("check", "tests.faulty:Hangs", "--timeout", 2)
    assert result.exit_code == 1
    assert "time limit of 2 s" in result.stdout


def test_an_unknown_name_is_wrong_usage():
    [task] = reported("check", "CartPol-v1", status=2)["tasks"]
    assert "Did you mean" in task["checks"][0]["detail"]


@pytest.mark.parametrize("line", ["", "Pong --skip build", "Pong --timeout 0", "Pong --policy act"])
def test_wrong_usage(line):
    result = invoke("check", *line.split())
    assert (result.exit_code, result.stdout) == (2, "")

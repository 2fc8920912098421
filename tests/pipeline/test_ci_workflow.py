"""The workflow that `init --ci` writes. Its shell steps run here, as a runner would run them."""

import pytest

from capsight.config.documents import read_document
from support import TINY, commit_all, edit_params, set_flags, sh

pytestmark = [pytest.mark.pipeline, pytest.mark.slow]


def test_a_pull_request_is_compared_with_the_champion_and_fails_its_gates(tmp_path):
    repository, store = (
        tmp_path / "repository",
        {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/team.db"},
    )
    (repository / ".github/workflows").mkdir(parents=True)
    (repository / ".github/workflows/capsight.yml").write_text("theirs")
    sh("git", "init", cwd=repository)
    flags = set_flags(TINY | {"evaluate.shapes": None})
    sh("capsight", "init", "my model", "--ci", "github", *flags, cwd=repository)
    commit_all(repository)
    assert (repository / ".github/workflows/capsight.yml").read_text() == "theirs"
    job = read_document(repository / ".github/workflows/capsight-2.yml")["jobs"]["reproduce"]
    root = repository / job["defaults"]["run"]["working-directory"]
    _, *steps = (step["run"] for step in job["steps"] if "run" in step)

    def summary(succeeds):
        (page := tmp_path / "summary.md").write_text("")
        runner = store | {"RUNNER_TEMP": str(tmp_path), "GITHUB_STEP_SUMMARY": str(page)}
        sh("bash", "-eo", "pipefail", "-c", "".join(steps), cwd=root, env=runner, succeeds=succeeds)
        return page.read_text()

    assert "models:/capsight/1: **would be promoted**" in summary(succeeds=True)
    sh("capsight", "promote", cwd=root, env=store)
    edit_params(
        root, {"optimizer.lr": 0.001, "promotion.gates": {"eval/captions/loss": {"at_most": 0}}}
    )
    compared = summary(succeeds=False)
    assert "models:/capsight/2: **would be refused**" in compared
    assert ("optimizer.lr" in compared, (tmp_path / "comparison.html").exists()) == (True, True)

"""What each command's --json gave in the release, by docs/reference/stability.md."""

_KEYS = {
    "inspect": "format images captions classes skipped splits duplicates_across_splits objection "
    "problem_count problems samples",
    "inspect.samples": "image width height captions labels split",
    "download": "path",
    "run": "model version run_id experiment_id store pretrain evaluate",
    "doctor": "checks estimate",
    "doctor.checks": "name status detail",
    "caption": "image caption log_prob attention",
    "embed": "out shape images",
    "sweep": "name run_id experiment_id metric best trials",
    "sweep.trials": "name setting run_id registry version value",
    "compare": "runs parameters warnings",
    "compare.runs": "name run_id evaluate",
    "promote": "model previous decision gates run_id experiment_id",
    "promote.gates": "gate passed finding",
    "rollback": "model previous decision",
    "lineage": "model run_id bundle_sha256 step repository commit uncommitted patch hardware "
    "parameters data packages audit commands",
    "import": "out backbone objective parameters",
    "export": "files preprocessing",
}


def with_released_keys(command, document):
    entries = document if isinstance(document, list) else [document]
    assert entries, command
    for entry in entries:
        assert set(_KEYS[command].split()) <= set(entry), command
        for key in (key for key in entry if f"{command}.{key}" in _KEYS):
            with_released_keys(f"{command}.{key}", entry[key])
    return document

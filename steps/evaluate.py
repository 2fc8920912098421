"""Runs one evaluation task on the bundle."""

from functools import partial

from capsight.config.metrics import starting_metrics
from capsight.errors import CapsightError, suggestion
from capsight.evaluation.factory import suited_task
from capsight.evaluation.scoring import SAMPLES, START_SAMPLES, ImageScores, score
from capsight.evaluation.signature import SIGNATURE_FILE, signature
from capsight.evaluation.starting_scores import starting_scores
from capsight.inference.bundle import Bundle
from capsight.pipeline.contexts import workspace_context
from capsight.pipeline.dvc.stage import StageRun
from capsight.pipeline.pinned import open_start
from capsight.reporting.headlines import beside_start
from capsight.utils.files import write_json
from capsight.utils.process import tune_allocator
from capsight.utils.terminal import report


def run(stage: StageRun) -> None:
    paths, config, name = stage.paths, stage.config, stage.task
    if name not in config.evaluate:
        raise CapsightError(f"evaluate has no task {name}. {suggestion(name, config.evaluate)}")
    bundle, context = Bundle.load(paths.model), workspace_context(paths, config, report)
    tune_allocator()
    settings, folder = config.evaluate[name], paths.evaluation / name
    task = suited_task(f"evaluate.{name}", settings, context, bundle)
    metrics, samples = score(task, settings, context, bundle, name, paths.evaluation)
    try:
        of_start, start = starting_scores(bundle, settings, context, partial(open_start, paths))
        metrics |= of_start
        if samples and not start and (guess := task.baseline(bundle)):
            start = ImageScores.of(samples.metric, guess.score, settings, context, guess.name)
        if start:
            start.save(folder / START_SAMPLES)
    except CapsightError as error:
        report(f"warning: the starting model was not scored, so `promote` will try again. {error}")
    if samples:
        samples.save(folder / SAMPLES)
    (folder / SIGNATURE_FILE).write_text(signature(settings, context))
    write_json(paths.task_metrics(name), metrics)
    shown = beside_start(settings.metrics, metrics)
    separator = "\n" if starting_metrics(metrics) else ", "
    report(separator.join(f"{key} {value}" for key, value in shown.items()))

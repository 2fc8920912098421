"""Runs one evaluation task on the bundle."""

from functools import partial

from capsight.config.metrics import starting_metrics
from capsight.errors import CapsightError, suggestion
from capsight.evaluation.evaluator import Evaluator
from capsight.evaluation.factory import suited_task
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
    task = suited_task(f"evaluate.{name}", config.evaluate[name], context, bundle)
    metrics = Evaluator({name: task}).evaluate(bundle, paths.evaluation)[name]
    try:
        metrics |= starting_scores(
            bundle, config.evaluate[name], context, partial(open_start, paths)
        )
    except CapsightError as error:
        report(f"warning: the starting model was not scored, so `promote` will try again. {error}")
    (paths.evaluation / name / SIGNATURE_FILE).write_text(signature(config.evaluate[name], context))
    write_json(paths.task_metrics(name), metrics)
    shown = beside_start(config.evaluate[name].metrics, metrics)
    separator = "\n" if starting_metrics(metrics) else ", "
    report(separator.join(f"{key} {value}" for key, value in shown.items()))

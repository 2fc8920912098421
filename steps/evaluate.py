"""Runs one evaluation task on the bundle."""

from capsight.errors import CapsightError, suggestion
from capsight.evaluation.context import EvalContext
from capsight.evaluation.evaluator import Evaluator
from capsight.evaluation.factory import suited_task
from capsight.evaluation.signature import SIGNATURE_FILE, signature
from capsight.inference.bundle import Bundle
from capsight.models.hardware import choose_hardware
from capsight.reporting.headlines import headlines
from capsight.utils.files import write_json
from capsight.utils.terminal import report
from capsight.workspace.dvc.stage import Stage


def run(stage: Stage) -> None:
    paths, config, name = stage.paths, stage.config, stage.task
    if name not in config.evaluate:
        raise CapsightError(f"evaluate has no task {name}. {suggestion(name, config.evaluate)}")
    bundle, hardware = Bundle.load(paths.model), choose_hardware(config.runtime.device)
    context = EvalContext(config.runtime, hardware, paths.cache, report, paths.root)
    task = suited_task(f"evaluate.{name}", config.evaluate[name], context, bundle)
    metrics = Evaluator({name: task}).evaluate(bundle, paths.evaluation)[name]
    (paths.evaluation / name / SIGNATURE_FILE).write_text(signature(config.evaluate[name], context))
    write_json(paths.task_metrics(name), metrics)
    shown = headlines(config.evaluate[name].metrics, metrics)
    report(", ".join(f"{key} {value}" for key, value in shown.items()))

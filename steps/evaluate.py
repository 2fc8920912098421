"""Runs one evaluation task on the bundle."""

from capsight.config.schema import Config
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
from capsight.workspace import paths as layout


def run(config: Config, name: str = "") -> None:
    if name not in config.evaluate:
        raise CapsightError(f"evaluate has no task {name}. {suggestion(name, config.evaluate)}")
    bundle, hardware = Bundle.load(layout.MODEL), choose_hardware(config.runtime.device)
    context = EvalContext(config.runtime, hardware, layout.CACHE, report)
    task = suited_task(f"evaluate.{name}", config.evaluate[name], context, bundle)
    metrics = Evaluator({name: task}).evaluate(bundle, layout.EVALUATION)[name]
    (layout.EVALUATION / name / SIGNATURE_FILE).write_text(
        signature(config.evaluate[name], context)
    )
    write_json(layout.task_metrics(name), metrics)
    report(", ".join(f"{key} {value}" for key, value in headlines(metrics).items()))

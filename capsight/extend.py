"""What a plug-in is made of. These names are public; see docs/reference/plugins.md."""

from capsight.config.base import Section
from capsight.config.metrics import Metric
from capsight.config.sections.tasks import TaskConfig
from capsight.data.io.locations import Location
from capsight.data.readers.request import Reader, Request
from capsight.data.samples import Problem, Sample, Source
from capsight.evaluation.context import EvalContext, TaskData
from capsight.evaluation.evaluator import Baseline, Step, Task
from capsight.inference.bundle import Bundle
from capsight.models.backbones.base import Backbone, Features
from capsight.models.family import Annotations, Family, Generated
from capsight.models.network import Network
from capsight.models.objective import Objective, WholeBatchObjective

__all__ = [
    "Annotations",
    "Backbone",
    "Baseline",
    "Bundle",
    "EvalContext",
    "Family",
    "Features",
    "Generated",
    "Location",
    "Metric",
    "Network",
    "Objective",
    "Problem",
    "Reader",
    "Request",
    "Sample",
    "Section",
    "Source",
    "Step",
    "Task",
    "TaskConfig",
    "TaskData",
    "WholeBatchObjective",
]

"""What evaluation works with in a workspace."""

from capsight.config.schema import Config
from capsight.evaluation.context import EvalContext
from capsight.models.hardware import Hardware, choose_hardware
from capsight.pipeline.paths import WorkspacePaths
from capsight.utils.terminal import Report


def workspace_context(
    paths: WorkspacePaths, config: Config, report: Report, hardware: Hardware | None = None
) -> EvalContext:
    hardware = hardware or choose_hardware(config.runtime.device)
    return EvalContext(
        config.runtime,
        hardware,
        paths.cache,
        report,
        paths.root,
        shared=paths.shared_cache,
        home=paths.home,
        finds_similar=config.downloads_weights,
        generated=paths.scenes,
        uses_user_cache=True,
    )


def spare_context(paths: WorkspacePaths, config: Config, report: Report) -> EvalContext:
    """The context of a stage that reserves no GPU, and uses one only if it is visible."""
    device = "cpu" if config.runtime.device == "cpu" else "auto"
    return workspace_context(paths, config, report, choose_hardware(device))

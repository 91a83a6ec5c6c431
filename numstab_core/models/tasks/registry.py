"""Finds a model's task: from its class if it is a Hugging Face model, or from what the caller says."""

from dataclasses import dataclass
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.tasks.classification import ClassificationTask
from numstab_core.models.tasks.detection import DetectionTask
from numstab_core.models.tasks.embeddings import EmbeddingTask
from numstab_core.models.tasks.generation import GenerationTask
from numstab_core.models.tasks.matching import MatchingTask
from numstab_core.models.tasks.outputs.scoring import CustomMetric
from numstab_core.models.tasks.question_answering import QuestionAnsweringTask
from numstab_core.models.tasks.reranking import RerankingTask
from numstab_core.models.tasks.speech import CtcTask, TranscriptionTask
from numstab_core.models.tasks.task import LogitsTask, Task, ValuesTask
from numstab_core.models.tasks.vision_language import VisionLanguageTask
from numstab_core.results.vocabulary import OutputKind

# The first that serves a model is its task.
TASKS: tuple[type[Task], ...] = (
    TranscriptionTask,
    VisionLanguageTask,
    GenerationTask,
    MatchingTask,
    CtcTask,
    RerankingTask,
    ClassificationTask,
    QuestionAnsweringTask,
    DetectionTask,
    EmbeddingTask,
    Task,
)
_TASK_OF_OUTPUT_KIND: dict[str, type[Task]] = {
    OutputKind.LOGITS: LogitsTask,
    OutputKind.VALUES: ValuesTask,
    OutputKind.EMBEDDINGS: EmbeddingTask,
    OutputKind.SCORES: RerankingTask,
}


def task_for(model: Any, processors: Processors) -> Task:
    """The task of a Hugging Face model, which need not have its weights yet."""
    return next(task for task in TASKS if task.serves(model))(processors)


@dataclass(frozen=True)
class OutputOptions:
    """What the caller says of the output. Either part replaces a guess."""

    output_kind: str | None = None
    metric: CustomMetric | None = None

    def __post_init__(self) -> None:
        if self.output_kind is not None and self.output_kind not in list(OutputKind):
            raise NumstabError(f"output_kind must be one of {', '.join(OutputKind)}, not {self.output_kind!r}.")
        if self.metric is not None and not callable(self.metric):
            raise NumstabError("metric must be a function from the reference's and the candidate's output to a number.")

    def applied_to(self, task: Task) -> Task:
        """The task to use in place of the guessed one, which may be that one with its metric set."""
        if self.output_kind:
            guessed_task = task
            task = _TASK_OF_OUTPUT_KIND[self.output_kind](guessed_task.processors)
            task.has_float_indices = guessed_task.has_float_indices
            task.has_fixed_sizes = guessed_task.has_fixed_sizes
            task.free_axes = guessed_task.free_axes
        task.metric = self.metric
        return task

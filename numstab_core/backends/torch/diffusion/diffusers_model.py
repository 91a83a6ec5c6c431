"""A diffusers model as the engine runs it."""

from collections.abc import Sequence

from numstab_core.backends.torch.diffusion.forecast import checked_picture_forecast
from numstab_core.backends.torch.diffusion.loading_rules import loading_keeps_fp32
from numstab_core.backends.torch.memory import ResourceForecast, RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.results.vocabulary import Recipe


class DiffusersModel(TorchModel):
    """A `PipelineModule`, a VAE or a denoiser. Only its forecast and its recipes differ from any other module's."""

    def forecast(self, batches: Sequence[Batch], options: RunOptions) -> ResourceForecast:
        return checked_picture_forecast(self.label, self.module, batches, options)

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return tuple(recipe for recipe in Recipe if recipe is not Recipe.LOAD or loading_keeps_fp32(self.module))

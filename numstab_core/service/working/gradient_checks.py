"""The gradient check, on the tensors that its form names."""

from torch import Tensor

from numstab_core.analyses.gradcheck import inputs
from numstab_core.analyses.gradcheck.check import check_gradients
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import arrays_in
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import (
    CheckpointTensor,
    GradcheckRequest,
    RandomTensor,
    TensorInput,
    TypedTensor,
    UploadedTensor,
)
from numstab_core.service.working.sources import find


def check_gradient(request: GradcheckRequest, access: Access, progress: Progress) -> Answer:
    def made(label: str, given: TensorInput) -> Tensor:
        try:
            return _tensor(given, access, progress)
        except NumstabError as error:
            raise NumstabError(f"{label}: {error}") from error

    values = {name: made(f"Input {name}", given) for name, given in request.inputs.items()}
    supplied: dict[str, str | Tensor] = {}
    for name, given in request.gradients.items():
        if given == TypedTensor(""):
            raise NumstabError(f"Gradient of {name}: Type an expression, or choose autograd's.")
        supplied[name] = given.text if isinstance(given, TypedTensor) else made(f"Gradient of {name}", given)
    upstream = made("Upstream gradient", UploadedTensor(request.upstream)) if request.upstream else None
    settings = vars(request.settings)
    report = check_gradients(request.expression, values, supplied, upstream=upstream, progress=progress, **settings)
    return Answer(request, request.expression, gradients=report)


def _tensor(given: TensorInput, access: Access, progress: Progress) -> Tensor:
    match given:
        case RandomTensor():
            return inputs.random_tensor(given.shape, given.distribution, given.scale, given.seed)
        case TypedTensor():
            return inputs.typed_tensor(given.text)
        case UploadedTensor():
            if given.upload is None:
                raise NumstabError("No file has been uploaded for it.")
            return inputs.chosen_tensor(arrays_in(access.paths(given.upload)), given.name, given.upload.label)
        case CheckpointTensor():
            if given.subject is None or not given.name:
                raise NumstabError("No tensor is chosen. Open a file on the home page first.")
            source = find(given.subject, access, progress).sources[given.variant]
            return inputs.chosen_tensor(source.checkpoints[-1].tensors, given.name, given.variant)

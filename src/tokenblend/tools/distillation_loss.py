"""`tokenblend.distillation_loss`. It imports torch only when it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenblend.errors import BlendFileError, DataError
from tokenblend.store.columns import IGNORED_LABEL

if TYPE_CHECKING:
    from torch import Tensor

_KEYS = ("teacher_ids", "teacher_logprobs", "labels", "position_ids")


def distillation_loss(student_logits: "Tensor", batch: Mapping[str, Any]) -> "Tensor":
    """Give the forward KL from the teacher to the student, over the teacher's k ids and one bucket for the rest.

    `batch` holds samples of `tokenblend.load`, and `student_logits` is the model's output for their `input_ids`, not
    shifted. The result is the mean, in nats, over the tokens that are trained on and do not begin a document.
    """
    import torch

    from tokenblend.tools.bucket_logits import BucketLogits

    if not isinstance(student_logits, torch.Tensor):
        raise BlendFileError(f"student_logits is a {type(student_logits).__name__}. Give the model output's `.logits`.")
    if missing := [key for key in _KEYS if key not in batch]:
        raise DataError(
            f"The batch has no {missing[0]}. Give samples of `tokenblend.load` from a blend with a `teacher`."
        )
    ids, logprobs, labels, positions = (torch.as_tensor(batch[key]) for key in _KEYS)
    _check_shapes(student_logits, ids)
    is_target = torch.zeros_like(labels, dtype=torch.bool)
    is_target[..., :-1] = (labels[..., 1:] != IGNORED_LABEL) & (positions[..., 1:] != 0)
    ids, logprobs, is_target = (tensor.to(student_logits.device) for tensor in (ids, logprobs, is_target))

    student = BucketLogits.apply(student_logits, ids.long())[is_target].log_softmax(-1)
    kept = logprobs[is_target].to(student.dtype).exp()
    teacher = torch.cat([kept, (1 - kept.sum(-1, keepdim=True)).clamp(min=0)], -1)
    return (teacher.xlogy(teacher) - teacher * student).sum() / max(len(teacher), 1)


def _check_shapes(logits: "Tensor", ids: "Tensor") -> None:
    if logits.shape[:-1] != ids.shape[:-1]:
        raise BlendFileError(
            f"student_logits has the shape {list(logits.shape)}, and the batch has {list(ids.shape[:-1])} tokens. "
            "Give the logits of all of `input_ids`, not shifted."
        )
    if (highest := int(ids.max())) >= logits.shape[-1]:
        raise BlendFileError(
            f"The student has logits for {logits.shape[-1]:,} ids, and the teacher predicts id {highest:,}. "
            "Give the student the dataset's `vocabulary_size`."
        )

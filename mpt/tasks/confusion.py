"""A classifier's counts over a validation set, and the macro F1 that follows from them."""

import torch
from torch import Tensor

BY_CLASS = "mpt.by_class"  # among the sums: for each class, how often it was right, true and predicted
CONFUSION = "mpt.confusion"  # a row for each true class, a column for each predicted one
MOST_CLASSES = 50  # in a confusion matrix, which no one could read beyond that


def count_classes(scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """The sums of one batch. Labels that name no class, such as -100, are left out."""
    classes = scores.shape[1]
    known = (labels >= 0) & (labels < classes)
    true, predicted = labels[known].long(), scores.argmax(1)[known]
    counts = [part.bincount(minlength=classes) for part in (true[true == predicted], true, predicted)]
    sums = {BY_CLASS: torch.stack(counts)}
    if classes <= MOST_CLASSES:
        sums[CONFUSION] = (true * classes + predicted).bincount(minlength=classes**2).view(classes, classes)
    return sums


def macro_f1(by_class: Tensor) -> float:
    """The mean F1 of the classes that occur among the labels or the predictions, as in scikit-learn."""
    right, true, predicted = by_class.double()
    return float((2 * right / (true + predicted)).nanmean())

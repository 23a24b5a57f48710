"""Whether a metric is better when lower or when higher, from its name."""

import re
from typing import Literal

_LOWER = "loss perplexity ppl nll bpb bpc error err mse rmse mae mape smape wer cer fid lpips ece brier kl"
_HIGHER = (
    "accuracy acc f precision recall sensitivity specificity auc auroc auprc ap map iou miou dice jaccard "
    "bleu sacrebleu rouge rougel rougelsum meteor chrf psnr ssim mrr ndcg hits top r mcc matthews kappa "
    "pearson pearsonr spearman spearmanr em exact reward rewards margin"
)


def known_direction(metric: str) -> Literal["min", "max"] | None:
    """`min` for `val_dice_loss`, `max` for `val_macro_f1`, and None for a name with no well-known word."""
    # A single letter counts only with its number, as in f1 and r2.
    words = {word.rstrip("0123456789") for word in re.findall(r"[a-z]\d+|[a-z]{2,}", metric.lower())}
    if words & set(_LOWER.split()):
        return "min"
    return "max" if words & set(_HIGHER.split()) else None

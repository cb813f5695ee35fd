"""Which way a metric is better."""

import math
import re
from collections.abc import Collection, Sequence

from runner_pkg.errors import ConfigError, suggest

RULES = ('greater', 'less')
# What the words of a name imply. In one word or group, 'less' comes first, because `top1_error` and
# `dice_loss` also name the score that they are the opposite of.
_LESS = (
    r'(loss(es)?|errors?|perplexity)(?![a-z])'
    r'|(?<![a-z])(err|mse|mae|rmse|wer|cer|ppl|nll|fid)(?![a-z])'
)
_GREATER = (
    r'(acc|accuracy|auc|auroc|precision|recall|iou|dice|bleu|rougel?|psnr|ssim)(?![a-z])|f1'
    r'|(?<![a-z])(map|ar)(?![a-z])|ar@'
)
_TOP = r'(?<![a-z])topk?(?![a-z])'


def rule_for(
    key: str, rule: str | None, greater_keys: Sequence[str] = (), less_keys: Sequence[str] = ()
) -> str:
    """`rule`; or what the user's lists say, of the whole name and then of a part; or the table."""
    if rule is not None:
        if rule not in RULES:
            raise ConfigError(
                f"rule must be 'greater' or 'less', and it is {rule!r}.{suggest(rule, RULES)}"
            )
        return rule
    name = key.lower()
    for matches in (str.__eq__, str.__contains__):
        for listed, words in zip(RULES, (greater_keys, less_keys), strict=True):
            if any(matches(name, word.lower()) for word in words):
                return listed
    # Split the words of `valTop1` and `bboxmAP`.
    spaced = re.sub(r'(?<=[a-z]{2})(?=[A-Z])', '_', key.replace('mAP', '_map')).lower()
    parts = spaced.split('/')
    implied = {'less' if re.search(_LESS, p) else 'greater' for p in parts if _says(p)}
    if len(implied) == 1:  # `loss/iou` and `errors/accuracy` could each be either
        return implied.pop()
    if not implied and re.search(_TOP, spaced):
        return 'greater'
    raise ConfigError(
        f"rule must be 'greater' or 'less', to say whether a higher '{key}' is better."
    )


def _says(part: str) -> bool:
    return bool(re.search(f'{_LESS}|{_GREATER}', part))


def is_better(score: float, other: float | None, rule: str) -> bool:
    """NaN is never better."""
    if other is None or math.isnan(score):
        return not math.isnan(score)
    return score > other if rule == 'greater' else score < other


def metric_named(key: str, metrics: Collection[str], argument: str) -> str:
    """The metric `key`; or the only one that it is short for, as `accuracy` for `accuracy/top1`."""
    if key in metrics:
        return key
    for wanted in (key.lower(), re.sub('^val[/_]', '', key.lower())):
        found = [name for name in metrics if name.lower() == wanted]
        found = found or [name for name in metrics if f'/{wanted}/' in f'/{name.lower()}/']
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise ConfigError(
        f"{argument}='{key}' {'fits several metrics' if found else 'is not a metric'}. "
        f'Write one of: {", ".join(found or metrics)}.'
    )

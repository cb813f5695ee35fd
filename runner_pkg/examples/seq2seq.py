"""Dates to rewrite, and the generation and the metric for a model such as T5."""

import random
from datetime import date, timedelta
from typing import Any

from runner_pkg import Runner
from runner_pkg.loops import Step

_STYLES = ('%B %d, %Y', '%d %b %Y', '%A, %d %B %Y')
_PADDING = -100


def dates(tokenizer: Any, split: str, size: int) -> list[dict[str, Any]]:
    """From `March 05, 1987` to `1987-03-05`. No day is in both 'train' and 'val'."""
    draw, pairs = random.Random(split), []
    for _ in range(size):
        day = date(1950, 1, 1) + timedelta(2 * draw.randrange(13_000) + (split == 'val'))
        text = f'normalise the date: {day.strftime(draw.choice(_STYLES))}'
        pairs.append(dict(tokenizer(text, text_target=day.isoformat())))
    return pairs


def generate(step: Step, batch: Any, tokenizer: Any, max_new_tokens: int = 16) -> dict[str, Any]:
    """An `eval_step`. A batch with no labels, as for `predict`, gives only the text."""
    inputs = {name: batch[name] for name in ('input_ids', 'attention_mask') if name in batch}
    tokens = step.model.generate(**inputs, max_new_tokens=max_new_tokens)
    result = {'pred': tokenizer.batch_decode(tokens, skip_special_tokens=True)}
    if 'labels' in batch:
        labels = batch['labels'].masked_fill(batch['labels'] == _PADDING, tokenizer.pad_token_id)
        result['target'] = tokenizer.batch_decode(labels, skip_special_tokens=True)
        result['loss'] = step.model(**batch).loss
    return result


def exact_match(preds: list[str], targets: list[str], shown: int = 8) -> dict[str, float]:
    """A metric, in percent. It logs the first few answers as a table."""
    Runner.current().log_table('answers', {'generated': preds[:shown], 'wanted': targets[:shown]})
    return {'exact_match': 100 * sum(map(str.__eq__, preds, targets)) / len(preds)}

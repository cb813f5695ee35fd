"""Wasted arithmetic that shows in how the data flow, on the fake clock."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner_pkg
from runner_pkg.profiling import dependence, stacks
from tests import clock

pytestmark = pytest.mark.usefixtures('costed_operators')
ROWS = torch.ones(4, 64, 32)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.codes = body, nn.Parameter(torch.ones(256, 32))
        self.one, self.other, self.score = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(64, 1)

    def forward(self, rows):
        return self.body(self, rows)


def diagnosed(folder, body, validations=0):
    model = Net(body)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with runner_pkg.diagnose(folder) as result:
        for _ in range(8):
            with clock.slowed(60):  # so that a few small steps are worth a finding
                model.train()(ROWS).backward()
                optimizer.step()
                for _ in range(validations):
                    with torch.no_grad():
                        model.eval()(ROWS)
    assert not result.diagnosis.failed_rules and 'the calls of a step' in result.diagnosis.examined
    return result.diagnosis


def distances(net, rows):
    gaps = net.one(rows).flatten(0, 1)[:, None] - net.codes
    return gaps.square().sum(-1).mean()


def absolute(net, rows):
    gaps = net.one(rows).flatten(0, 1)[:, None] - net.codes
    return gaps.abs().sum(-1).mean()


def cosines(net, rows):
    hidden = net.one(rows).flatten(0, 1)
    return functional.cosine_similarity(hidden[:, None], hidden[None], -1).mean()


def repeated(net, rows):
    keys = net.one(rows).unsqueeze(1).repeat(1, 64, 1, 1)
    return (net.other(rows).unsqueeze(2) @ keys.mT).softmax(-1).mean()


def pairs(net, rows):
    hidden = net.one(rows)
    left = hidden.repeat_interleave(64, 1)
    return net.score(torch.cat([left, hidden.repeat(1, 64, 1)], -1)).mean()


def attention(net, rows, dropout=0.0):
    queries = net.one(rows).view(2, 512, 8)
    scores = queries @ queries.mT
    return (functional.dropout((scores / 4).softmax(-1), dropout) @ queries).mean()


def products(net, rows):
    every = net.one(rows)[:, :, None] * net.other(rows)[:, None]
    return every.sum(-1).mean()


def diagonal(net, rows):
    every = net.one(rows).view(-1, 8) @ net.other(rows).view(-1, 8).T
    return every.diag().mean()


@pytest.mark.parametrize(
    ('body', 'code', 'shape', 'words'),
    [
        (distances, 'gaps =', '(256, 256, 32)', 'torch.cdist'),
        (repeated, 'keys =', '(4, 64, 64, 32)', 'Broadcast'),
        (pairs, 'left =', '(4, 4096, 32)', 'before the rows are repeated'),
        (attention, 'scores =', '(2, 512, 512)', 'scaled_dot_product_attention'),
        (cosines, 'return', 'from (1, 256, 32) and (256, 1, 32)', 'normalise'),
        (absolute, 'gaps =', '(256, 256, 32)', 'p=1'),
        (products, 'every =', '(4, 64, 64, 32)', 'einsum'),
        (diagonal, 'every =', '(1024, 1024)', 'compute only those'),
    ],
)
def test_an_inflated_tensor_is_charged_to_the_line_that_makes_it(
    tmp_path, body, code, shape, words
):
    (finding,) = diagnosed(tmp_path, body).findings
    assert finding.cause == 'inflated_tensor' and finding.code.startswith(code)
    assert shape in finding.summary and words in finding.fix and finding.share > 0.6


def fused(net, rows):
    queries = net.one(rows).view(1, 2, 512, 8)
    return functional.scaled_dot_product_attention(queries, queries, queries).mean()


def wide_layer(net, rows):
    return functional.linear(net.one(rows), net.codes.repeat(4, 1)).logsumexp(-1).mean()


def with_dropout(net, rows):
    return attention(net, rows, 0.1)


def scores_in_the_loss(net, rows):
    queries = net.one(rows).view(2, 512, 8)
    weights = (queries @ queries.mT).softmax(-1)
    return (weights @ queries).mean() + weights.square().mean()


def joins_inside_a_call(net, rows):
    gaps = hidden = net.one(rows)
    for _ in range(3):
        gaps = torch.diff(hidden, prepend=gaps[..., :1])
    return gaps.mean()


def joins_data(net, rows):
    wide = rows.flatten(0, 1).repeat(1, 16)
    for _ in range(8):
        wide = torch.cat([wide, net.score(wide[:, -64:])], 1)
    return wide[0].mean()


def copies_with_dropout(net, rows):
    return functional.dropout(net.one(rows).repeat(32, 1, 1)).mean()


@pytest.mark.parametrize(
    'body',
    [
        fused,
        wide_layer,
        with_dropout,
        scores_in_the_loss,
        copies_with_dropout,
        joins_data,
        joins_inside_a_call,
    ],
)
def test_a_size_that_is_needed_is_no_inflation(tmp_path, body):
    assert 'inflated_tensor' not in [each.cause for each in diagnosed(tmp_path, body).findings]


def nearest_codes(net, rows):
    with torch.no_grad():
        gaps = (rows.flatten(0, 1).unsqueeze(1) - net.codes).abs().sum(-1)
    return net.one(net.codes[gaps.argmin(1)]).mean()


def test_pairs_with_no_gradient_are_known_by_their_calls(tmp_path):
    (finding,) = diagnosed(tmp_path, nearest_codes).findings
    assert finding.code.startswith('gaps =') and 'torch.cdist' in finding.fix
    assert '(256, 256, 32)' in finding.fix


def test_a_lines_time_in_validation_counts_with_its_time_in_the_step(tmp_path):
    first, *_ = diagnosed(tmp_path, nearest_codes, validations=3).findings
    assert first.code.startswith('gaps =') and first.share > 0.7
    assert 'in the step and in validation' in first.summary


def grows(net, rows):
    hidden = seen = net.one(rows)
    for _ in range(60):
        seen = torch.cat([seen, hidden], 1)
    return seen[0, 0].mean()


def test_a_tensor_that_grows(tmp_path):
    finding = diagnosed(tmp_path, grows).findings[0]
    assert finding.cause == 'growing_tensor' and 'torch.cat([seen' in finding.code
    assert 'to (4, 3904, 32): each of 60 joins' in finding.summary and 'list' in finding.fix


def recurrence(net, rows):
    state = rows[:, 0]
    for row in rows.unbind(1):
        given = net.one(row).sin().cos()
        state = (given + net.other(state)).tanh()
    return state.mean()


def hidden_recurrence(net, rows):
    def advance(row):
        net.state = (net.one(row).sin().cos() + net.other(net.state)).tanh()
        return net.state

    net.state = rows[:, 0]
    return torch.stack([advance(row) for row in rows.unbind(1)]).mean()


@pytest.mark.parametrize('body', [recurrence, hidden_recurrence])
def test_a_recurrence_is_told_what_to_move_out_and_never_to_batch(tmp_path, body):
    (finding,) = diagnosed(tmp_path, body).findings
    assert finding.cause == 'recurrence' and 'before the loop' in finding.fix
    assert 'ectorise' not in finding.fix and 'batch' not in finding.fix


def decoder(net, rows, dropout=False):
    state = rows[:, :1]
    for _ in range(6):
        if dropout:
            keys = functional.dropout(net.one(rows.repeat(1, 16, 1)))
        else:
            keys = net.one(rows.repeat(1, 16, 1)).tanh()
        state = (state @ keys.mT).softmax(-1) @ keys
    return state.mean()


@pytest.mark.parametrize('dropout', [False, True])
def test_a_line_that_gives_the_same_in_each_turn_unless_it_is_random(tmp_path, dropout):
    findings = diagnosed(tmp_path, lambda net, rows: decoder(net, rows, dropout)).findings
    said = ['the same result 6 times' in f.summary for f in findings if f.cause == 'loop_invariant']
    assert said == ([] if dropout else [True])


def test_a_line_is_not_invariant_if_its_input_is_written_through_a_view(tmp_path):
    path = tmp_path / 'loop.py'
    path.write_text('flat = x.view(-1)\nfor i in r:\n    flat[i] = 0\n    y = f(x)\n    z = f(w)\n')
    assert [dependence.is_invariant(str(path), line, 1) for line in (4, 5)] == [False, True]


def normalised(net, rows):
    total = 0
    for row in net.one(rows).unbind(1):
        same = functional.batch_norm(net.other(rows), None, None, training=True)
        total += functional.batch_norm(row, None, None, training=True).sin().sum() + same.sum()
    return total


def test_batch_statistics_in_a_loop_make_a_fix_change_the_results(tmp_path):
    (finding,) = diagnosed(tmp_path, normalised).findings
    assert finding.cause == 'python_loop' and finding.changes_results


def grows_by_copies(net, rows):
    hidden = net.one(rows[:, :1])
    seen = hidden.repeat(1, 64, 1)
    for _ in range(60):
        seen = torch.cat([seen, hidden.repeat(1, 64, 1)], 1)
    return seen[0, 0].mean()


def test_what_grows_is_not_charged_to_the_small_copies_that_it_takes(tmp_path):
    assert [f.cause for f in diagnosed(tmp_path, grows_by_copies).findings][0] == 'growing_tensor'


class Spikes:
    voltage = 0

    def fire(me, current):
        me.voltage = (0.9 * me.voltage + current).detach()
        return (current + me.voltage).sigmoid()


def spiking(net, rows):
    neuron = Spikes()
    return torch.stack([neuron.fire(row) for row in net.one(rows).unbind(1)]).mean()


def test_state_with_no_gradient_in_a_called_function_makes_a_recurrence(tmp_path):
    text = ' '.join(each.fix for each in diagnosed(tmp_path, spiking).findings)
    assert 'through me.voltage' in text and 'ectorise' not in text


def rows_inside_a_recurrence(net, rows):
    hidden = net.one(rows[0, :16])
    for _ in range(8):
        parts = []
        for row in hidden:  # named
            parts.append(row.sin() * row.mean())
        hidden = torch.stack(parts)
    return hidden.mean()


def recurrence_for_each_row(net, rows):
    total = 0
    for row in net.one(rows[0, :16]):  # named
        state = row.cos()
        for _ in range(8):
            state = (state + row).tanh()
        total += state.sum()
    return total


@pytest.mark.parametrize('body', [rows_inside_a_recurrence, recurrence_for_each_row])
def test_of_nested_loops_the_one_with_free_turns_is_named(tmp_path, body):
    (finding,) = diagnosed(tmp_path, body).findings
    line = int(finding.summary.partition('begins on line ')[2].split()[0])
    with open(__file__) as source:
        assert finding.cause == 'python_loop' and '# named' in source.readlines()[line - 1]


def layers(net, rows):
    hidden = net.one(rows)
    return net.other(hidden).mean()


def test_with_no_finding_the_costliest_lines_are_printed(tmp_path):
    found = diagnosed(tmp_path, layers)
    assert not found.findings and 'return net.other(hidden).mean()' in '\n'.join(found.lines())


@pytest.mark.parametrize(
    ('body', 'carried'),
    [
        ('g = r[i] + 0.9 * g; out[i] = g', 'g'),
        ('x = x + layer(x)', 'x'),
        ('mean.mul_(0.9).add_(r[i]); out[i] = r[i] - mean', 'mean'),
        ('out[i] = mean.add_(r[i]).clone()', 'mean'),
        ('self.h = cell(r[i], self.h)', 'self.h'),
        ('out[i] = out[i - 1] * r[i]', 'out'),
        ('seen.append(f(seen[-1]))', 'seen'),
        ('action = policy(env.observe()); env.step(action)', 'env'),
        ('total += r[i]; out[i] = total', 'total'),
        ('total += f(r[i]); meter = total.item() / 9; print(total)', ''),
        ('g = 0.9 * g.item() + r[i]', 'g'),
        ('v = f(r[i])\n    if v > best: best, where = v, i', ''),
        ('y = f(r[i]); total = total + y + 1; seen.append(y)', ''),
        ('out[i] = f(out[i]); count += 1; other[count] = out.shape[0]', ''),
        ('seen = r[i] if i else None; np.random.seed(i); y = np.sin(seen)', ''),
        ('seen = torch.cat([seen, f(r[i])]); best = max(best, r[i])', ''),
    ],
)
def test_what_a_turn_takes_from_the_one_before(tmp_path, body, carried):
    path = tmp_path / 'loop.py'
    path.write_text(f'import numpy as np\nfor i in range(9):\n    {body}\n')
    assert dependence.loops_around(str(path), 3, 1) == ((2, 3 + body.count('\n'), carried),)


@pytest.mark.parametrize('record', ['slowlib/__init__.py', '__editable__.slowlib.pth'])
def test_an_installed_package_is_known_by_its_record_wherever_it_is(tmp_path, record):
    (tmp_path / 'slowlib-1.dist-info').mkdir()
    (tmp_path / 'slowlib-1.dist-info/RECORD').write_text(f'{record},sha256=abc,1\r\n')
    is_own = stacks.is_own(str(tmp_path / 'slowlib/__init__.py'), 'slowlib')
    assert is_own == ('editable' in record) and stacks.is_own(__file__, __name__)
    assert not stacks.is_own(sys.modules['torch'].__file__, 'torch')

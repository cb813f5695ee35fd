import re
from functools import partial

import pytest
import torch

from runner_pkg.logs.redact import redact, redact_command, redact_text
from tests import kit

SECRETS = dict(
    refreshToken='Z01q',
    comet_key='Z02q',
    SMTP_PASS='Z03q',
    credentials=dict(user=dict(id='Z04q')),
    database='postgres://me:a/b@Z05q@localhost:5432/db',
    signed='https://localhost/a?X-Amz-Signature=Z06q&b=Z07q',
    headers=['Authorization: Basic Z08q==', 'X-Api-Key: Z09q'],
    passphrase=b'Z10q two',
    backend_args=dict(key='Z11q', secret='Z12q'),
    connection='Server=a;AccountKey=Z13q;',
    login=partial(print, password='Z14q'),
    hub='hf_' + 'Z15q' * 9,
    flags='--db-password="one Z16q"',
    words=['--password', 'Z18q'],
    api_key='long-Z17q',
)


def test_no_secret_reaches_a_file_that_others_can_read(tmp_path, capsys):
    cfg = kit.config(tmp_path / 'run', service=SECRETS)
    cfg['default_hooks']['logger'].update(out_dir=str(tmp_path / 'copy'), keep_local=False)
    kit.train(cfg, kit.At('before_train', 0, lambda r: r.logger.info('Sending long-Z17q along')))
    readable = [p for p in tmp_path.rglob('*') if p.is_file() and p.stat().st_mode & 0o044]
    assert any(p.name == 'config.py' for p in readable)
    found = {p.name: re.findall(rb'Z\d\dq', p.read_bytes()) for p in readable}
    assert not any(found.values()) and 'Z17q' not in capsys.readouterr().out, found
    assert 'Z01q' in next((tmp_path / 'run').glob('*/config.py')).read_text()


@pytest.mark.parametrize(
    'text',
    [
        'Step [5/9]  loss_token: 0.3100  first_pass: 2  key: accuracy',
        'hf://owner/model@main and http://localhost:8080/a@b',
        "dict(eos_token='</s>', data_key='img', max_tokens=512, author='A', use_auth=True)",
    ],
)
def test_ordinary_text_stays(text):
    assert redact_text(text) == text


def test_ordinary_settings_stay_and_commands_are_masked():
    settings = dict(key='loss', pad_token='<p>', tokenizer=dict(name='a'), bypass='x', keys=['img'])
    assert redact(settings) == settings
    words = ['--wandb-key', 'a', 'secrets.x=b', 'https://u:c@localhost/?sig=d']
    assert redact_command(words) == [
        '--wandb-key',
        '***',
        'secrets.x=***',
        'https://***@localhost/?sig=***',
    ]


ROWS = [{'text': f'Record Z{n:02}q', 'label': n % 2} for n in range(8)]


def lengths(rows):
    inputs = torch.tensor([[float(len(row['text']))] * 4 for row in rows])
    return inputs, torch.tensor([row['label'] for row in rows])


def rows_of(rows=None, texts=()):
    return rows or [{'text': text, 'label': 0} for text in texts]


@pytest.mark.parametrize(
    'dataset, helpers, in_config_py',
    [
        (ROWS, {}, False),
        (tuple(ROWS), {}, False),
        (dict(type='torch.utils.data.ConcatDataset', datasets=[ROWS[:4], ROWS[4:]]), {}, False),
        (dict(type=rows_of, rows=ROWS), {}, False),
        (dict(type=rows_of, texts=[row['text'] for row in ROWS]), {}, True),
        (ROWS[:4], {'splits': {'all': ROWS}}, False),
    ],
)
def test_no_sample_of_a_config_reaches_a_checkpoint_or_run_json(
    tmp_path, dataset, helpers, in_config_py
):
    loader = dict(dataset=dataset, batch_size=4, collate_fn=lengths)
    kit.train(kit.config(tmp_path, train_dataloader=loader, **helpers))
    files = [path for path in tmp_path.rglob('*') if path.is_file()]
    leaks = {path.name for path in files if b'Record Z' in path.read_bytes()}
    assert leaks == ({'config.py'} if in_config_py else set())


def test_a_resume_still_sees_that_such_a_list_has_changed(tmp_path):
    def config(texts, epochs):
        loader = dict(dataset=dict(type=rows_of, texts=texts), batch_size=2, collate_fn=lengths)
        return kit.config(tmp_path, train_dataloader=loader, train_cfg=dict(max_epochs=epochs))

    kit.train(config(['a', 'b'], 1))
    resumed = kit.train(config(['b', 'a'], 2), resume=True)
    assert "train_dataloader.dataset.texts: '<list of 2" in kit.log_of(resumed)

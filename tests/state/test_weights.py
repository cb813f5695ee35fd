import functools
import http.server
import json
import os
import threading

import pytest
import torch
from safetensors.torch import save_file

from runner_pkg import ConfigError, Runner
from runner_pkg.errors import InputError
from tests import kit

SAVERS = {
    'bare.pt': torch.save,
    'nested.pt': lambda state, path: torch.save({'model': state}, path),
    'ddp.pt': lambda state, path: torch.save({f'module.{k}': v for k, v in state.items()}, path),
    'old.pt': functools.partial(torch.save, _use_new_zipfile_serialization=False),
    'MODEL.SAFETENSORS': save_file,
}


def loaded(tmp_path, source):
    runner = Runner.from_cfg(kit.config(tmp_path / 'run', load_from=str(source)))
    runner.val()
    return runner


@pytest.mark.parametrize('name', SAVERS)
def test_each_kind_of_file_loads(tmp_path, name):
    model = kit.net()
    SAVERS[name](model.state_dict(), tmp_path / name)
    assert torch.equal(loaded(tmp_path, tmp_path / name).model[4].weight, model[4].weight)


def test_a_url_loads_and_its_token_stays_out_of_the_log(tmp_path, monkeypatch):
    model = kit.net()
    torch.save(model.state_dict(), tmp_path / 'weights.pt')
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        runner = loaded(tmp_path, f'http://127.0.0.1:{server.server_port}/weights.pt?token=hunter2')
    assert torch.equal(runner.model[0].weight, model[0].weight)
    assert 'weights.pt?token=***' in kit.log_of(runner) and 'hunter2' not in kit.log_of(runner)


def test_a_head_of_another_shape_stays_fresh_and_is_reported(tmp_path):
    state = {**kit.net().state_dict(), '4.weight': torch.zeros(9, 8), 'extra': torch.zeros(1)}
    del state['0.bias']
    torch.save(state, tmp_path / 'other.pt')
    with pytest.raises(InputError, match='does not fit the model'):
        loaded(tmp_path, tmp_path / 'other.pt')
    keys = dict(load_from=tmp_path / 'other.pt', train_cfg=dict(max_epochs=0))
    runner = kit.train(kit.config(tmp_path / 'run', **keys))
    assert torch.equal(runner.model[0].weight, state['0.weight']) and runner.model[4].weight.any()
    for note in (
        'missing from the file: 0.bias',
        'unexpected in the file: extra',
        'left fresh: 4.weight',
    ):
        assert note in kit.log_of(runner)


def test_it_fails_if_nothing_matches(tmp_path):
    torch.save({'other.weight': torch.zeros(1)}, tmp_path / 'other.pt')
    with pytest.raises(InputError, match='no weight in .* fits the model'):
        loaded(tmp_path, tmp_path / 'other.pt')


def test_a_fine_tuning_run_starts_from_its_weights_and_resumes_from_its_own(tmp_path):
    torch.save(kit.net().state_dict(), tmp_path / 'start.pt')
    cfg = kit.config(tmp_path / 'a', load_from=str(tmp_path / 'start.pt'), resume=True)
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(7))
    assert kit.weights(kit.train(cfg)) == kit.weights(
        kit.train(cfg, work_dir=tmp_path / 'b', resume=False)
    )


def test_frozen_layers_keep_their_weights_and_statistics(tmp_path):
    runner = Runner.from_cfg(
        kit.config(tmp_path, freeze=['[01]'], custom_hooks=[dict(type='EMAHook')])
    )
    before = kit.weights(runner)
    runner.train()
    assert [key for key, value in kit.weights(runner).items() if value != before[key]] == [
        '4.weight',
        '4.bias',
    ]


def test_freezing_a_layer_that_does_not_exist_is_an_error(tmp_path):
    with pytest.raises(
        ConfigError, match="freeze: the model has no layer '0.wieght'. Did you mean '0.weight'"
    ):
        Runner.from_cfg(kit.config(tmp_path, freeze=['0.wieght']))


def test_testing_refuses_to_score_fresh_weights(tmp_path):
    kit.train(kit.config(tmp_path))
    cfg = kit.config(tmp_path, load_from=str(tmp_path / 'last_checkpoint'))
    cfg['test_dataloader'] = cfg['val_dataloader']
    assert Runner.from_cfg(cfg).test()['loss'] > 0
    with pytest.raises(InputError, match='does not fit the model'):
        Runner.from_cfg({**cfg, 'model': dict(type=kit.net, width=5)}).test()


def test_a_starting_file_that_the_run_set_aside_is_still_found(tmp_path):
    kit.train(kit.config(tmp_path))
    cfg = kit.config(tmp_path, load_from=str(tmp_path / 'epoch_3.pth'))
    with pytest.raises(kit.Crash):
        kit.train(cfg, kit.crash_at(2))
    assert 'Loaded 9 tensors' in kit.log_of(kit.train(cfg, resume='auto'))


class Twin(torch.nn.Module):
    """With `wrap`, its parts are inside DataParallel and torch.compile."""

    def __init__(self, wrap=False):
        super().__init__()
        stem, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
        self.stem = torch.nn.DataParallel(stem) if wrap else stem
        self.head = torch.compile(head, backend='eager') if wrap else head
        self.LayerNorm, self.gamma = torch.nn.LayerNorm(2), torch.nn.Parameter(torch.rand(2))
        torch.nn.init.normal_(self.LayerNorm.weight)


def assert_loads(tmp_path, source, saved, model):
    Runner(model, tmp_path / 'run', device='cpu').load_checkpoint(source, strict=True)
    torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize('wrapped', ['file', 'model'])
def test_keys_match_whatever_part_is_wrapped_and_under_berts_old_names(tmp_path, wrapped):
    saved = Twin(wrapped == 'file')
    state = {
        key.replace('Norm.weight', 'Norm.gamma').replace('Norm.bias', 'Norm.beta'): value
        for key, value in saved.state_dict().items()
    }
    torch.save(state, tmp_path / 'w.pt')
    assert_loads(tmp_path, tmp_path / 'w.pt', saved, Twin(wrapped == 'model'))


def test_a_folder_of_sharded_bin_files_loads(tmp_path):
    saved = Twin()
    for key, value in saved.state_dict().items():
        torch.save({key: value}, tmp_path / f'{key}.bin')
    index = {'weight_map': {key: f'{key}.bin' for key in saved.state_dict()}}
    (tmp_path / 'pytorch_model.bin.index.json').write_text(json.dumps(index))
    assert_loads(tmp_path, tmp_path, saved, Twin())


def test_a_url_is_fetched_again_only_when_its_file_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    path, first, second = tmp_path / 'w.pt', Twin(), Twin()

    def publish(model, time):
        torch.save(model.state_dict(), path)
        os.utime(path, (time, time))

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f'http://127.0.0.1:{server.server_port}/w.pt'
        for served, time, expected in ((first, 1, first), (second, 1, first), (second, 9, second)):
            publish(served, time)
            assert_loads(tmp_path, url, expected, Twin())
        path.unlink()
        runner = Runner(Twin(), tmp_path / 'later', device='cpu')
        with pytest.raises(InputError, match='404'):
            runner.load_checkpoint(url)
        server.shutdown()
    runner.load_checkpoint(url)
    assert runner.model.gamma.equal(second.gamma) and 'an earlier download' in kit.log_of(runner)


def test_with_ema_an_evaluation_uses_weights_whose_keys_were_renamed(tmp_path):
    torch.save(
        {f'module._orig_mod.{k}': v for k, v in kit.net().state_dict().items()}, tmp_path / 'a.pt'
    )
    cfg = kit.config(tmp_path, noisy=False, load_from=str(tmp_path / 'a.pt'))
    plain, averaged = (
        Runner.from_cfg({**cfg, 'custom_hooks': hooks}) for hooks in ([], [dict(type='EMAHook')])
    )
    assert averaged.val() == plain.val() and 'WARNING' not in kit.log_of(averaged)

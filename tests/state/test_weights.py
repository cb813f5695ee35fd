import functools
import http.server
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
    runner = loaded(tmp_path, tmp_path / 'other.pt')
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

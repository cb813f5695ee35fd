"""Settings for large models, and text where a switch belongs."""

import dataclasses

import pytest
import torch
from torch import nn

from runner_pkg import load_config
from runner_pkg.builders.check import check_config
from runner_pkg.config.sections import SECTIONS
from runner_pkg.errors import ConfigError
from runner_pkg.loops.preparation import apply_memory_options
from runner_pkg.recovery import WatchdogHook
from tests import kit

FLAGS = [
    (name, option.name)
    for name, kind in {**SECTIONS, 'watchdog': WatchdogHook}.items()
    for option in dataclasses.fields(kind)
    if option.type in (bool, bool | None)
]


@pytest.mark.parametrize('section, key', FLAGS)
def test_the_text_false_is_not_taken_for_true(tmp_path, section, key):
    with pytest.raises(ConfigError, match=f'{section}.{key}: must be True or False'):
        check_config({**kit.config(tmp_path), section: {key: 'false'}})


@pytest.mark.parametrize('fsdp, words', [({}, 'turns it off'), (True, 'nothing on one process')])
def test_fsdp_settings_that_do_nothing_are_refused(tmp_path, fsdp, words):
    with pytest.raises(ConfigError, match=words):
        kit.train(kit.config(tmp_path, fsdp=fsdp))


def test_a_bad_policy_is_refused_on_one_process_too(tmp_path):
    with pytest.raises(ConfigError, match='fsdp.mp_policy'):
        check_config(kit.config(tmp_path, fsdp=dict(mp_policy='bf16')))


def test_a_recomputed_layer_takes_keywords_and_learns_from_inputs_with_no_gradient():
    model, points = nn.Sequential(nn.Linear(3, 2)), torch.randn(4, 3)
    apply_memory_options(model, dict(activation_checkpointing='0'))
    model[0](input=points).sum().backward()
    torch.testing.assert_close(model[0].weight.grad[0], points.sum(0))
    with pytest.raises(ConfigError, match="there is no '1'"):
        apply_memory_options(model, dict(activation_checkpointing='1'))


@pytest.mark.slow
def test_a_recomputed_layer_of_transformers_gives_the_same_gradients():
    library = pytest.importorskip('transformers')
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    model = library.LlamaForCausalLM(library.LlamaConfig(vocab_size=9, **sizes)).train()
    tokens, gradients, calls = torch.randint(9, (2, 5)), [], []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    for paths in ([], ['model.layers.0']):
        apply_memory_options(model, dict(activation_checkpointing=paths))
        loss = model(tokens, labels=tokens).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
    assert len(calls) == 3


@pytest.mark.parametrize('value', [True, False])
def test_an_option_of_compile_can_be_given_where_the_config_has_a_switch(tmp_path, value):
    (tmp_path / 'config.py').write_text(f'compile = {value}')
    assert load_config(tmp_path / 'config.py', ['compile.dynamic=True']).compile == {
        'dynamic': True
    }


def test_quoted_numbers_in_a_list_stay_the_names_of_layers(tmp_path):
    (tmp_path / 'config.py').write_text('')
    assert load_config(tmp_path / 'config.py', ["freeze=['0', '1.10']"])['freeze'] == ['0', '1.10']

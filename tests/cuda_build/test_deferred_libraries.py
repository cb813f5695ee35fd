"""Models that others wrote, built without memory."""

import pytest

from tests.distributed.test_deferred import assert_built_alike

pytestmark = [pytest.mark.slow, pytest.mark.cuda_build]
SMALL = dict(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, vocab_size=500)


@pytest.mark.parametrize(
    'name', ['resnet18', 'vit_tiny_patch16_224', 'convnext_atto', 'swin_tiny_patch4_window7_224']
)
def test_timm(name):
    import timm

    assert_built_alike(lambda: timm.create_model(name))


@pytest.mark.parametrize('name', ['llama', 'gpt2', 'bert', 't5'])
@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
def test_transformers(name, dtype):
    import transformers

    config = transformers.AutoConfig.for_model(name, **SMALL, intermediate_size=256)
    assert_built_alike(lambda: transformers.AutoModel.from_config(config, dtype=dtype))


def test_lora_on_a_pretrained_model():
    import peft
    import transformers

    def build():
        base = transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')
        return peft.get_peft_model(base, peft.LoraConfig(r=32, fan_in_fan_out=True))

    assert_built_alike(build)


def test_a_detector():
    from torchvision.models import detection

    assert_built_alike(
        lambda: detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
    )

"""Every config that the three packages ship. `pytest -rP` shows the counts and the refusals."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize('package', ['mmpretrain', 'mmseg', 'mmdet'])
def test_the_check_refuses_only_what_mmengine_cannot_run(lab, tmp_path, package):
    lab.run(Path(__file__).parent / 'scripts/check_shipped.py', package, tmp_path / 'out.json')
    results = json.loads((tmp_path / 'out.json').read_text())
    refused = {name: result for name, result in results.items() if 'refusal' in result}
    warned = {name: result for name, result in results.items() if result.get('warnings')}
    print(f'{package}: {len(results) - len(refused)} of {len(results)} configs pass.')
    for name, result in {**refused, **warned}.items():
        print(name, result)
    assert {name: each['refusal'] for name, each in refused.items() if not each['mmengine']} == {}
    # mmpretrain's Twins configs misspell `_delete_`, so what they mean to drop stays.
    others = [w for each in warned.values() for w in each['warnings'] if "'_delete'." not in w]
    assert others == []
    # A broken install would fail everything, on mmengine too.
    assert len(refused) < len(results) / 10

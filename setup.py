import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r"__version__ = '(.+)'", (HERE / 'runner_pkg/__init__.py').read_text())[0]

setup(
    name='runner_pkg',
    version=VERSION,
    description='A config-driven PyTorch training runner that says why training is slow.',
    long_description=(HERE / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    python_requires='>=3.10',
    packages=find_packages(include=['runner_pkg', 'runner_pkg.*']),
    package_data={
        'runner_pkg': ['py.typed', 'cli/starter/*', 'analysis/report/*.css', 'analysis/report/*.js']
    },
    entry_points={'console_scripts': ['runner-pkg = runner_pkg.cli:main']},
    install_requires=[
        'torch>=2.6',
        'mmengine>=0.10.7',
        'numpy>=1.24',
        'torch-tb-profiler>=0.4.3',
        'tensorboard>=2.12',
        'pyyaml>=6',
        'orjson>=3.9',
        'msgspec>=0.19',
        'pillow>=10.1',
        'psutil>=5.9',
        'rich>=13',
        'safetensors>=0.4',
        'fsspec>=2023.1',
    ],
    extras_require={
        'examples': ['mlxtend>=0.23'],
        'visdom': ['visdom>=0.3; python_version >= "3.12"'],
        'transformers': ['transformers>=4.40', 'huggingface_hub>=0.24'],
        'wandb': ['wandb>=0.19'],
        'mlflow': ['mlflow>=2.20'],
        's3': ['s3fs>=2024.6'],
        'timm': ['timm>=1.0', 'torchvision>=0.21'],
        'bench': ['mlflow-skinny', 'pytorch-ignite', 'lightning'],
        'docs': ['sphinx>=8', 'myst-parser>=4', 'furo'],
        'dev': [
            'pytest>=8',
            'pytest-xdist',
            'hypothesis',
            'torchmetrics',
            'omegaconf',
            'torchdata',
            'ruff',
            'mypy',
            'import-linter',
            'build',
            'types-psutil',
            'types-PyYAML',
        ],
    },
)

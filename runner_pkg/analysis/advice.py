"""What to do about a costly line, by the kind of work below it.

Caching a random transform would change the training. So a fix says to do work ahead of time only
for what comes before those: reading, decoding, parsing and tokenising.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from runner_pkg.analysis.lines import Hotspot, line_of
from runner_pkg.analysis.timeline import Site


@dataclass(frozen=True)
class Work:
    """`pattern` is sought in the call, its modules and its line. `left` is the part of the time
    that the fix usually leaves."""

    pattern: str
    what: str
    fix: str
    left: float = 0.02
    cause: str = ''
    in_loader: bool | None = None  # None is anywhere


_DECODING = Work(
    r'Jpeg|PngImage|ImageFile|Image\.open|imread|imdecode|decode_(image|jpeg|png)|pil_loader'
    r'|read_image|Image\.convert',
    'decodes and shrinks images',
    'Make the files smaller once, ahead of training, or cache them decoded. Random transforms '
    'stay in the loader.',
    in_loader=True,
)
_REGROWING = Work(
    '', 'copies all that it has gathered so far', 'Append to a list, and join it once at the end.'
)
WORKS = (
    Work(
        r'gc\.collect|empty_cache',
        'frees memory by hand',
        'Remove it: Python and torch free memory by themselves.',
        0.0,
        'garbage_collection',
    ),
    Work(
        r'torch\.save|save_pretrained|save_checkpoint|save_file|pickle\.dump|np\.save',
        'saves to disk',
        'Save less often, or only when the score improves; the gain is for a tenth as often.',
        0.1,
        'checkpoint',
    ),
    Work(
        r'deepcopy',
        'makes a deep copy',
        'Do not copy in every call: copy once and update in place, or copy only what is changed.',
    ),
    Work(
        r'^[\w.]*\.(copy|clone)\n',
        'copies an array',
        'Use a view, or pick what is needed first and copy only that.',
    ),
    Work(
        r'\bsleep\b|\bsocket\b|\bssl\b|http|urllib|boto|fsspec',
        'waits on something outside the CPU',
        'Wait less often, or in another thread; keep remote data on a local disk.',
    ),
    Work(
        r'matplotlib|tensorboard|SummaryWriter|wandb|mlflow|add_(scalar|histogram|image)|savefig'
        r'|save_image|make_grid|tqdm|\blogging\b|\bprint\(',
        'logs or draws',
        'Log less often, such as once in 50 steps or once an epoch.',
        in_loader=False,
    ),
    Work(
        r'from_pretrained|create_model|load_state_dict',
        'builds or loads the same thing again',
        'Build it once, outside the loop, and keep it.',
    ),
    Work(
        r'(?m)^[^#\n]*\bnext\(iter\(',
        'starts the loader again for one batch',
        'Make the iterator once, and keep it until it runs out.',
        in_loader=False,
    ),
    Work(
        r'\.compress\b|savez_compressed',
        'compresses',
        'Leave it uncompressed, use a lower level, or do it in another thread.',
    ),
    Work(
        r'writerows?\b|to_csv|json\.dump\b',
        'writes a file',
        'Append only what is new, or write less often.',
        in_loader=False,
    ),
    Work(
        r'choice\(.*replace=False|(randperm|permutation)\(.*\)\[:',
        'shuffles all items to pick a few',
        'Draw the indices with randint, or with np.random.default_rng().choice.',
    ),
    Work(
        r'\bif [\w.\[\]]+ (not )?in [\w.]+[\]):]',
        'searches a collection for each item',
        'If that is a list, make it a set once.',
    ),
    Work(
        r'^[\w.]*\.index\n', 'searches a list', 'Build a dict of the positions once, and use that.'
    ),
    _DECODING,
    Work(
        r'tokeniz|encode_plus|\bspacy|\bnltk',
        'tokenises text',
        'Tokenise once, ahead of training, or a whole batch at a time with a fast tokenizer.',
    ),
    Work(
        r'torch\.load|np\.load|numpy\.load|NpzFile|zipfile|tarfile|gzip|read_csv|read_parquet|h5py'
        r'|json\.loads?|pickle\.loads?|loadtxt|loadmat|\bopen\(|lmdb|listdir|glob|soundfile'
        r'|librosa\.load|torchaudio\.load',
        'opens and reads files',
        'Read or open them once and keep them in memory, or store uncompressed arrays, a chunk for '
        'each sample, that can be mapped.',
    ),
    Work(
        r'pandas',
        'looks rows up in pandas',
        'Convert the table to numpy arrays once, ahead of the loop, and index those.',
    ),
    Work(
        r'sklearn|torchmetrics',
        'computes a metric',
        'Collect the predictions, and compute it once an epoch, with tensor operations.',
        in_loader=False,
    ),
    Work(
        r'^(torch\.)?(tensor|as_tensor|\w*Tensor)\n',
        'builds a tensor from Python objects',
        'Keep the data as one tensor, and index it; or use np.stack and torch.from_numpy.',
    ),
    Work(
        r'^torch\.(default_collate|TensorDataset|Subset|_MapDatasetFetcher|\w*Sampler\.)',
        'fetches each sample by itself, and stacks them',
        'Index a whole batch at once: give the dataset a __getitems__, or slice the tensors.',
        in_loader=True,
    ),
)


def work_at(site: Site, *, in_loader: bool) -> Work | None:
    line = line_of(site)
    if line and line.regrows:
        return _REGROWING
    below = site.frames[site.frames.index(line) :] if line else []
    evidence = [site.call, *site.modules, line.code if line else '', *(f.function for f in below)]
    # The call alone is tried first, because its line may hold other calls too.
    texts = ('\n'.join(evidence[: 1 + len(site.modules)]) + '\n', '\n'.join(evidence))
    candidates = [work for work in WORKS if work.in_loader in (None, in_loader)]
    found = (work for text in texts for work in candidates if re.search(work.pattern, text))
    is_resize = in_loader and any(each.function.startswith('Resize.') for each in site.frames)
    return next(found, None) or (_DECODING if is_resize else None)


def work_of(hotspot: Hotspot, *, in_loader: bool) -> Work | None:
    """The kind that takes most of its time, if one does."""
    seconds: defaultdict[Work | None, float] = defaultdict(float)
    for stack in hotspot.stacks:
        seconds[work_at(stack.site, in_loader=in_loader)] += stack.seconds
    return max(seconds, key=seconds.__getitem__)


def joined_by_work(
    hotspots: Sequence[Hotspot], *, in_loader: bool
) -> list[tuple[Hotspot, Work | None]]:
    """One fix mends all hotspots with the same kind of work, so they are one. Costliest first."""
    joined: dict[Work | int, tuple[Hotspot, Work | None]] = {}
    for hotspot in hotspots:
        work = work_of(hotspot, in_loader=in_loader)
        key = work or id(hotspot)  # a hotspot of no known kind stays apart
        if key in joined:
            first, _ = joined[key]
            hotspot = Hotspot(first.unit, [*first.stacks, *hotspot.stacks])
        joined[key] = hotspot, work
    return sorted(joined.values(), key=lambda pair: -pair[0].seconds)

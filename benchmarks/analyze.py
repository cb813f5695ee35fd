"""Time `runner-pkg analyze` against Holistic Trace Analysis (HTA), and on ten times the trace.

python benchmarks/analyze.py TRACE_FOLDER HTA_PYTHON

TRACE_FOLDER holds one gzipped GPU trace. HTA_PYTHON has HolisticTraceAnalysis==0.5.0 installed.
"""

import argparse
import gzip
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SCALE = 10
TARGET_SPEEDUP = 3
COMMAND = [str(Path(sys.executable).with_name('runner-pkg')), 'analyze', '--json']
HTA_SCRIPT = """
import json, sys, time
from hta.trace_analysis import TraceAnalysis

start = time.perf_counter()
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
load_s = time.perf_counter() - start
row = analysis.get_temporal_breakdown(visualize=False).iloc[0]
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
work_s = time.perf_counter() - start
device = {f'{key}_us': float(row[f'{key}_time(us)']) for key in ('idle', 'compute', 'non_compute')}
print(json.dumps({'load_s': load_s, 'work_s': work_s, 'device': device}))
"""


@dataclass(frozen=True)
class Run:
    wall_s: float
    peak_mb: float
    output: str


def measure(command: list[str]) -> Run:
    with tempfile.TemporaryFile('w+') as output, tempfile.TemporaryFile('w+') as errors:
        start = time.perf_counter()
        environment = {**os.environ, 'HTA_DISABLE_NS_ROUNDING': '1'}
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise SystemExit(f'{command[0]} failed:\n{errors.read()}')
        # Linux counts in kilobytes, and macOS in bytes.
        peak_mb = usage.ru_maxrss / (1 << 20 if sys.platform == 'darwin' else 1 << 10)
        return Run(wall_s, peak_mb, output.read())


def write_longer(source: Path, target: Path) -> None:
    """Repeat the trace's events, each copy after the one before."""
    trace = json.loads(gzip.decompress(source.read_bytes()))
    events = trace.pop('traceEvents')
    timed = [event for event in events if 'ts' in event]
    end_us = max(event['ts'] + event.get('dur', 0) for event in timed)
    length_us = math.ceil(end_us - min(event['ts'] for event in timed))
    with gzip.open(target, 'wt', compresslevel=1) as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [')
        for copy in range(SCALE):
            file.write((',' if copy else '') + json.dumps(events)[1:-1])
            for event in timed:
                event['ts'] += length_us
        file.write(']}')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('folder', type=Path)
    parser.add_argument('hta_python')
    parser.add_argument('--rounds', type=int, default=3)
    args = parser.parse_args()
    sources = list(args.folder.glob('*.json.gz'))
    if len(sources) != 1:
        parser.error(f'{args.folder} must hold one *.json.gz trace, and holds {len(sources)}')
    with tempfile.TemporaryDirectory() as scratch:
        longer = Path(scratch, 'longer.json.gz')
        # In another process, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_longer, sources[0], longer).result()
        commands = {
            'runner-pkg analyze': [*COMMAND, str(args.folder)],
            'HTA': [args.hta_python, '-c', HTA_SCRIPT, str(args.folder.resolve())],
            f'runner-pkg analyze, {SCALE}x trace': [*COMMAND, str(longer)],
        }
        rounds = [list(map(measure, commands.values())) for _ in range(args.rounds)]
    runs = list(zip(*rounds, strict=True))
    times_s = [statistics.median(run.wall_s for run in same) for same in runs]
    peaks_mb = [max(run.peak_mb for run in same) for same in runs]
    for name, time_s, peak_mb in zip(commands, times_s, peaks_mb, strict=True):
        print(f'{name:32}{time_s:7.2f} s{peak_mb:7.0f} MB')

    hta = [json.loads(run.output.splitlines()[-1]) for run in runs[1]]
    hta_work_s = statistics.median(result['work_s'] for result in hta)
    hta_load_s = statistics.median(result['load_s'] for result in hta)
    ours = json.loads(runs[0][0].output)['traces'][0]['device']
    gap_us = max(abs(ours[key] - value) for key, value in hta[0]['device'].items())
    speedup, memory = hta_work_s / times_s[0], peaks_mb[0] / peaks_mb[1]
    growth = (times_s[2] / times_s[0], peaks_mb[2] / peaks_mb[0])
    print(f'Largest difference between the breakdowns: {gap_us:.3f} us')
    print(f"{times_s[1] / times_s[0]:.1f}x faster than HTA's whole process")
    print(f'{speedup:.1f}x faster than HTA less its start-up (target: {TARGET_SPEEDUP}x)')
    print(f"{hta_load_s / times_s[0]:.1f}x faster than HTA's loading alone")
    print(f"{memory:.2f} of HTA's memory (target: under 1)")
    print(f'{SCALE}x trace: {growth[0]:.1f}x time, {growth[1]:.1f}x memory (target: {SCALE}x)')
    return int(gap_us > 1 or speedup < TARGET_SPEEDUP or memory >= 1 or max(growth) > SCALE)


if __name__ == '__main__':
    raise SystemExit(main())

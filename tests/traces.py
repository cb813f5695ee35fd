"""Building and checking the events of a trace."""

import json
from collections import defaultdict


def span(name, start_us, duration_us, cat='user_annotation', tid=1, pid=1, **args):
    args = {key.replace('_', ' '): value for key, value in args.items()}
    return dict(
        ph='X', name=name, cat=cat, pid=pid, tid=tid, ts=start_us, dur=duration_us, args=args
    )


def write(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**header, 'traceEvents': events}))
    return path


def assert_nests(events):
    """On each thread, a range that begins inside another ends inside it."""
    threads = defaultdict(list)
    for event in events:
        if event['ph'] == 'X':
            start_ns = round(event['ts'] * 1e3)
            end_ns = start_ns + round(event['dur'] * 1e3)
            threads[event['pid'], event['tid']].append((start_ns, -end_ns, event['name']))
    for ranges in threads.values():
        still_open = []
        for start_ns, negative_end_ns, name in sorted(ranges):
            while still_open and still_open[-1][0] <= start_ns:
                still_open.pop()
            assert not still_open or -negative_end_ns <= still_open[-1][0], (name, still_open[-1])
            still_open.append((-negative_end_ns, name))

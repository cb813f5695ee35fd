"""Three recipes from start to finish: by hand, with us, with Lightning and with the Trainer.

A machine's speed drifts by more than they differ. So each is a process of its own, all are under
way at once, and only one at a time is let run, for a short turn. A contender's time is the sum of
its turns. Waiting for the disk goes on during the others' turns, and so counts less than it would.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from recipe_loops import CONTENDERS, RECIPES

TURN_S = 0.5
TARGET_RATIO = 1.02


class Contender:
    def __init__(self, recipe, name, root):
        self.folder, self.turns = root / name, []
        self.folder.mkdir()
        command = [sys.executable, Path(__file__).with_name('recipe_loops.py'), recipe, name]
        with open(root / f'{name}.log', 'wb') as self.log:
            self.process = subprocess.Popen(
                [*command, self.folder], stdout=self.log, stderr=self.log
            )
        self.process.send_signal(signal.SIGSTOP)

    def take_turn(self):
        began = time.time()
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(TURN_S)
        self.process.send_signal(signal.SIGSTOP)
        self.turns.append((began, time.time()))
        if self.process.returncode:
            raise RuntimeError(Path(self.log.name).read_text()[-3000:])

    def seconds_in(self, first, last):
        return sum(max(0, min(last, ended) - max(first, began)) for began, ended in self.turns)

    def result(self):
        """The peers borrow our example datasets. Importing those is not counted against them."""
        marks = json.loads((self.folder / 'result.json').read_text())
        whole_s = self.seconds_in(0, time.time()) - self.seconds_in(
            *marks.get('our_imports', (0, 0))
        )
        return self.seconds_in(*marks['training']), whole_s, marks['loss']


def race(recipe):
    with tempfile.TemporaryDirectory() as root:
        field = {name: Contender(recipe, name, Path(root)) for name in CONTENDERS}
        try:
            while running := [each for each in field.values() if each.process.poll() is None]:
                for each in running:
                    each.take_turn()
        finally:
            for each in field.values():
                each.process.kill()
        return {name: each.result() for name, each in field.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument('--recipe', choices=RECIPES, action='append', help='default: all three')
    for recipe in parser.parse_args().recipe or RECIPES:
        results = race(recipe)
        print(f'{recipe} (target: {TARGET_RATIO} of by_hand, and less than both peers)')
        for name, (training_s, whole_s, loss) in results.items():
            ratio = training_s / results['by_hand'][0]
            print(
                f'  {name:<11} training {training_s:6.1f} s, {ratio:.3f}   '
                f'whole process {whole_s:6.1f} s   validation loss {loss:.3f}',
                flush=True,
            )


if __name__ == '__main__':
    main()

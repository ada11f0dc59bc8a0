"""Answers each line of its input as it arrives, many at once: python serving_loop.py WEIGHTS < questions.txt"""

import queue
import sys
import threading

import lanec

engine = lanec.Engine(lanec.compile(weights=sys.argv[1] if sys.argv[1:] else sys.exit(__doc__), memory="1GiB"))
inbox: queue.Queue[str | None] = queue.Queue()  # none ends the input
asked: dict[lanec.Request, str] = {}


def read() -> None:
    for line in sys.stdin:
        inbox.put(line.strip())
    inbox.put(None)


threading.Thread(target=read, daemon=True).start()
line: str | None = ""
while line is not None or engine.busy:
    if (not inbox.empty() or not engine.busy) and (line := inbox.get()):
        try:
            asked[engine.submit(line, max_tokens=64)] = line
        except lanec.Error as error:
            print(error, file=sys.stderr)
    for update in engine.step():  # one forward pass, for every request at once
        if update.finish:
            print(asked.pop(update.request), "->", update.error or update.request.text)

"""Runs in a trainer's environment, and answers calls of a module's functions: a JSON line in, and a JSON line out."""

import importlib
import json
import os
import sys
import traceback


def serve(module, answers):
    """Each call gets a forked process. So the imports are paid once, and a trainer's global state starts afresh."""
    for line in sys.stdin:
        if os.fork():
            if os.wait()[1]:
                sys.exit("The trainer's process died.")
            continue
        name, arguments, keywords = json.loads(line)
        try:
            answer = {"result": getattr(module, name)(*arguments, **keywords)}
        except BaseException:  # a parser exits
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    serve(importlib.import_module(sys.argv[1]), os.fdopen(int(sys.argv[2]), "w"))
